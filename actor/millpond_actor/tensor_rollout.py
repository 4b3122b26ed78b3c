"""A rollout that stays on its simulator's device, and goes to the host once for each chunk."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from millpond_actor.adapters.tensor_simulator import TensorStep
from millpond_actor.adapters.tensor_vector import TensorVector
from millpond_actor.driver import Driver, call_env
from millpond_actor.recorder import Recorder
from millpond_actor.rollout import RawChunk, Rollout, check_field_names
from millpond_actor.vectors.base import Flags
from millpond_core.data.arrays import to_numpy
from millpond_core.data.tree import Tree, flatten, map_tree, nest
from millpond_core.errors import EnvError
from millpond_core.policies.base import has_state
from millpond_core.tensors.convert import to_tensor, where_lanes
from millpond_core.tensors.transfer import to_host


class TensorRollout(Rollout):
    """Steps the simulator of a driver's `TensorVector`. The policy must be on the same device."""

    def __init__(self, driver: Driver, replays: bool = False) -> None:
        super().__init__(driver, replays)
        assert isinstance(driver.vector, TensorVector)
        self._vector = driver.vector
        device = self._vector.simulator.device
        self._obs = map_tree(lambda leaf: to_tensor(leaf).to(device), driver.obs)
        self._first = np.ones(self._vector.lanes, bool)
        self._info_recorder = Recorder()
        self._policy_fields: set[str] = set()

    def _take_steps(self, length: int) -> RawChunk:
        recurrent = has_state(self._driver.state)
        state_before = map_tree(torch.clone, self._driver.state)
        rows, states_after, extras = zip(*(self._step() for _ in range(length)), strict=True)
        columns = map_tree(_stacked, *rows)
        if "value" in columns:
            self._add_next_values(columns, states_after[-1])
        on_device = {"columns": columns, "extras": dict(enumerate(extras))}
        if recurrent:
            on_device |= {"before": state_before, "after": map_tree(_stacked, *states_after)}
        if (moments := self._driver.policy.return_moments) is not None:
            on_device["scaled_reward"] = moments.scale(columns["reward"])

        fetched = _fetched(on_device)
        columns = map_tree(to_numpy, fetched["columns"])
        self._check_actions(columns)
        self._add_host_fields(columns, [fetched["extras"][t] for t in range(length)])
        return RawChunk(
            columns=columns,
            state_before=fetched.get("before"),
            states_after=fetched.get("after", {}),
            scaled_reward=None if moments is None else to_numpy(fetched["scaled_reward"]),
        )

    def _step(self) -> tuple[dict[str, Tree], Tree, dict[str, Any]]:
        """Takes one step. Returns its fields, the state that goes with `next_obs`, and extras."""
        driver = self._driver
        obs = self._obs
        action, fields, state = driver.act(obs)
        self._policy_fields = set(fields)
        check_field_names(of_policy=self._policy_fields, of_info=set())
        step: TensorStep = call_env(driver.heartbeat, self._vector.simulator.step, action)
        row = {
            "obs": obs,
            "next_obs": step.next_obs,
            "reward": step.reward,
            "terminated": step.terminated,
            "truncated": step.truncated,
            # A user's policy may write its next results into the same tensors.
            **map_tree(torch.clone, {"action": action, **fields}),
        }
        state = map_tree(torch.clone, state)
        if "value" in fields:
            row["next_value"] = self._final_value(step, state, row["value"])
        self._obs = step.obs
        if has_state(state):
            ended = step.terminated | step.truncated
            driver.state = where_lanes(ended, driver.initial_state(), state)
        return row, state, step.extras

    def _final_value(self, step: TensorStep, state: Tree, value: Tensor) -> Tensor:
        """Returns what each lane would bootstrap from, if this step truncates its episode."""
        # Asking whether any lane was truncated is free on the CPU, but would wait for a GPU.
        if step.has_final_obs and (not step.truncated.is_cpu or step.truncated.any()):
            return self._driver.value_on_device(step.next_obs, state)
        return value

    def _add_next_values(self, columns: Tree, last_state: Tree) -> None:
        """Completes `next_value`, which so far holds only for the steps that end an episode."""
        last_obs = map_tree(lambda leaf: leaf[-1], columns["next_obs"])
        last_value = self._driver.value_on_device(last_obs, last_state)
        following = torch.cat([columns["value"][1:], last_value[None]])
        ended = columns["terminated"] | columns["truncated"]
        columns["next_value"] = torch.where(ended, columns["next_value"], following)

    def _check_actions(self, columns: Tree) -> None:
        """Makes the check that other vectors make before each step."""
        if not np.isfinite(columns["action"]).all():
            every_step: Flags = np.ones_like(columns["terminated"])
            self._observation_checks.check_acted_on(columns["obs"], every_step)
            raise EnvError("the policy gave an action that is not finite")

    def _add_host_fields(self, columns: Tree, extras: list[dict[str, Any]]) -> None:
        """Adds the episodes' numbers and starts, and the extras that are recorded."""
        ended = columns["terminated"] | columns["truncated"]
        self._info_recorder.start(len(ended))
        for t, of_the_step in enumerate(extras):
            self._info_recorder.add(nest(self._vector.pick(of_the_step)))
            self._vector.info_log.count(ended[t])
        info = self._info_recorder.columns()
        check_field_names(of_policy=self._policy_fields, of_info=info.keys())
        columns["episode_id"], columns["seed"] = self._vector.number_episodes(ended)
        columns["episode_start"] = np.concatenate([self._first[None], ended[:-1]])
        self._first = ended[-1]
        columns |= info


def _stacked(*rows: Tensor) -> Tensor:
    return torch.stack(rows)


def _fetched(tree: Tree) -> Tree:
    """Returns the tree with its tensors on the host, after one wait for the device."""
    tensors = [leaf for leaf in flatten(tree).values() if isinstance(leaf, Tensor)]
    copies = iter(to_host(tensors))
    return map_tree(lambda leaf: next(copies) if isinstance(leaf, Tensor) else leaf, tree)
