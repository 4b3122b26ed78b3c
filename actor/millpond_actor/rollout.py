"""Steps of a vector, gathered into the columns of a chunk."""

import numpy as np
import torch

from millpond_actor.driver import Driver
from millpond_core.arrays import Array, to_numpy, to_tensor
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.base import has_state
from millpond_core.tree import Path, Tree, flatten, map_tree, nest

_OURS = frozenset(
    {"obs", "next_obs", "action", "reward", "terminated", "truncated", "skip", "next_value"}
    | {"raw_reward", "discounted_return"}
)


class Rollout:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._discounted = np.zeros(driver.vector.lanes)

    @torch.inference_mode()
    def collect(self, length: int) -> tuple[Tree, Tree | None]:
        """The next `length` steps as [T, B, ...] columns, and the recurrent state before them."""
        driver = self._driver
        recurrent = has_state(driver.state)
        state = map_tree(torch.clone, driver.state) if recurrent else None
        flat: dict[Path, Array] = {}
        states_after = []
        for t in range(length):
            obs, action, fields, state_after, step = driver.move()
            if not _OURS.isdisjoint(fields):
                taken = min(_OURS.intersection(fields))
                raise MillpondError(f'the policy records "{taken}", a field that the actor fills')
            if taken_names := {path[0] for path in step.info} & {*_OURS, *fields}:
                raise ConfigError(
                    f'env.record_info has "{min(taken_names)}", another field\'s name'
                )
            row = {
                "obs": obs,
                "action": action,
                "reward": step.reward,
                "terminated": step.terminated,
                "truncated": step.truncated,
                "next_obs": step.next_obs,
                **({} if step.skip is None else {"skip": step.skip}),
                **fields,
            }
            _record(flat, flatten(row) | step.info, t, length)
            if recurrent:
                states_after.append(map_tree(torch.clone, state_after))
        columns = nest(flat)
        ended = columns["terminated"] | columns["truncated"]
        if "value" in columns:
            columns["next_value"] = self._next_values(columns, ended, states_after)
        if driver.policy.return_moments is not None:
            self._normalize_rewards(columns, ended)
        return columns, state

    def _next_values(self, columns: Tree, ended: Array, states_after: list[Tree]) -> Array:
        """Mostly the following step's value. Ends and the last row get one more pass together."""
        next_value: Array = np.roll(columns["value"], -1, axis=0)
        missing = ended.copy()
        missing[-1] = True
        obs = self._driver.tensors(map_tree(lambda leaf: leaf[missing], columns["next_obs"]))
        state = self._driver.state
        if states_after:
            chosen = torch.from_numpy(missing)
            state = map_tree(lambda *rows: torch.stack(rows)[chosen], *states_after)
        next_value[missing] = to_numpy(self._driver.policy.value(obs, state))
        return next_value

    def _normalize_rewards(self, columns: Tree, ended: Array) -> None:
        policy = self._driver.policy
        assert policy.return_moments is not None
        raw = columns["raw_reward"] = columns["reward"]
        restarts = ended | columns.get("skip", False)
        discounted = columns["discounted_return"] = np.empty(raw.shape, np.float32)
        for t in range(len(raw)):
            discounted[t] = running = policy.settings.reward_gamma * self._discounted + raw[t]
            self._discounted = np.where(restarts[t], 0.0, running)
        moments = policy.return_moments
        scaled = to_numpy(moments.scale(to_tensor(raw.astype(np.float32)).to(moments.mean.device)))
        # Clipping must not hide an infinite reward from the check that refuses it.
        columns["reward"] = np.where(np.isfinite(raw), scaled, raw)


def _record(columns: dict[Path, Array], row: dict[Path, Tree], t: int, length: int) -> None:
    if t and row.keys() != columns.keys():
        odd = ".".join(min(row.keys() ^ columns.keys()))
        raise MillpondError(f'field "{odd}" is there on some steps and not on others')
    for path, leaf in row.items():
        array = to_numpy(leaf)
        if t == 0:
            # A simulator may give whole rewards on one step and fractions on the next.
            dtype = np.float64 if path == ("reward",) else array.dtype
            columns[path] = np.empty((length, *array.shape), dtype)
        columns[path][t] = array
