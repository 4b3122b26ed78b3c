"""Steps of a vector, gathered into the columns of a chunk."""

import numpy as np
import torch

from millpond_actor.checks import ChunkChecks
from millpond_actor.driver import Driver
from millpond_actor.vectors.base import Flags, Step
from millpond_core.arrays import Array, to_numpy, to_tensor
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.base import has_state
from millpond_core.policies.inputs import entries, masked_choices
from millpond_core.tree import Path, Tree, flatten, map_tree, nest

_OURS = frozenset(
    {"obs", "next_obs", "action", "reward", "terminated", "truncated", "skip", "next_value"}
    | {"discounted_return", "seed", "config_hash"}
)
_OURS_OR_THE_INFOS = frozenset({"raw_reward", "episode_id", "episode_start", "ticks", "censored"})


def row_of(obs: Tree, action: Tree, step: Step, first: Flags) -> dict[str, Tree]:
    """The fields of one step that do not come from the policy."""
    if taken := step.info.keys() & _OURS:
        raise ConfigError(f'env.record_info has "{min(taken)}", another field\'s name')
    return {
        "obs": obs,
        "action": action,
        "reward": step.reward,
        "terminated": step.terminated,
        "truncated": step.truncated,
        "next_obs": step.next_obs,
        "episode_id": step.episode_id,
        "episode_start": first,
        "seed": step.seed,
        **({} if step.skip is None else {"skip": step.skip}),
        **step.info,
    }


class Rollout:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._discounted = np.zeros(driver.vector.lanes)
        spaces, settings = driver.vector.spaces, driver.policy.settings
        named = getattr(settings, "conditions", ())
        self._checks = ChunkChecks(
            masked_choices(spaces, settings.action_mask),
            entries(spaces.observation, named, "policy.conditions"),
        )

    @torch.inference_mode()
    def collect(self, length: int) -> tuple[Tree, Tree | None]:
        """The next `length` steps as [T, B, ...] columns, and the recurrent state before them."""
        driver = self._driver
        recurrent = has_state(driver.state)
        state = map_tree(torch.clone, driver.state) if recurrent else None
        flat: dict[Path, Array] = {}
        states_after = []
        for t in range(length):
            obs, first, action, fields, state_after, step = driver.move()
            if taken := fields.keys() & (_OURS | _OURS_OR_THE_INFOS):
                name = min(taken)
                raise MillpondError(f'the policy records "{name}", a field that the actor fills')
            if taken := fields.keys() & step.info.keys():
                raise ConfigError(f'env.record_info has "{min(taken)}", another field\'s name')
            _record(flat, flatten(row_of(obs, action, step, first) | fields), t, length)
            if recurrent:
                states_after.append(map_tree(torch.clone, state_after))
        columns = nest(flat)
        ended = columns["terminated"] | columns["truncated"]
        after = map_tree(lambda *rows: torch.stack(rows), *states_after) if recurrent else {}
        self._checks.check(columns, flatten(map_tree(_as_numbers, after)))
        columns.setdefault("raw_reward", columns["reward"])
        columns["config_hash"] = np.full(ended.shape, driver.vector.identity.config_hash, np.uint64)
        if "value" in columns:
            columns["next_value"] = self._next_values(columns, ended, after)
        if driver.policy.return_moments is not None:
            self._normalize_rewards(columns, ended)
        return columns, state

    def _next_values(self, columns: Tree, ended: Array, states_after: Tree) -> Array:
        """Mostly the following step's value. Ends and the last row get one more pass together."""
        next_value: Array = np.roll(columns["value"], -1, axis=0)
        missing = ended.copy()
        missing[-1] = True
        obs = self._driver.tensors(map_tree(lambda leaf: leaf[missing], columns["next_obs"]))
        state = self._driver.state
        if has_state(state):
            state = map_tree(lambda rows: rows[torch.from_numpy(missing)], states_after)
        next_value[missing] = to_numpy(self._driver.policy.value(obs, state))
        return next_value

    def _normalize_rewards(self, columns: Tree, ended: Array) -> None:
        policy = self._driver.policy
        assert policy.return_moments is not None
        raw = columns["reward"]
        # A reward is discounted to its action's first tick, so the next lies `ticks` further on.
        decay = policy.settings.reward_gamma ** columns.get("ticks", np.ones(raw.shape))
        restarts = ended | columns.get("skip", False)
        discounted = columns["discounted_return"] = np.empty(raw.shape, np.float32)
        for t in range(len(raw)):
            discounted[t] = running = self._discounted + raw[t]
            self._discounted = np.where(restarts[t], 0.0, decay[t] * running)
        moments = policy.return_moments
        scaled = to_numpy(moments.scale(to_tensor(raw.astype(np.float32)).to(moments.mean.device)))
        # Clipping must not hide an infinite reward from the check that refuses it.
        columns["reward"] = np.where(np.isfinite(raw), scaled, raw)


def _as_numbers(state: torch.Tensor) -> Array:
    return to_numpy(state.float() if state.dtype == torch.bfloat16 else state)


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
