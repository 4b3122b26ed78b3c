"""Gathers the steps of a vector into the columns of a chunk."""

import logging
from collections.abc import Set
from typing import NamedTuple

import numpy as np
import torch

from millpond_actor.chunk_checks import ChunkChecks
from millpond_actor.driver import Driver, Move
from millpond_actor.observation_checks import ObservationChecks
from millpond_actor.recorder import Recorder
from millpond_actor.vectors.base import Flags, Step, games_over
from millpond_core.data.arrays import Array, to_numpy
from millpond_core.data.chunk import GAME_CONTINUES, UNSCALED_REWARD
from millpond_core.data.tree import Tree, at, flatten, map_tree
from millpond_core.errors import ConfigError, EnvError, MillpondError
from millpond_core.policies.base import has_state
from millpond_core.policies.inputs import condition_entries, masked_choices
from millpond_core.tensors.convert import to_tensor

log = logging.getLogger("millpond")

# Neither a policy nor an environment's info may give these fields.
_ACTOR_FIELDS = frozenset(
    {"obs", "next_obs", "action", "reward", "terminated", "truncated", "skip", "next_value"}
    | {"discounted_return", "seed", "config_hash", UNSCALED_REWARD}
)
# An environment's info may give these, but a policy may not.
_ENV_FIELDS = frozenset({"raw_reward", "episode_id", "episode_start", "ticks", "censored"})
_RESERVED_FIELDS = _ACTOR_FIELDS | _ENV_FIELDS


class RawChunk(NamedTuple):
    """The steps of a chunk, before they are checked and the derived fields are added.

    Attributes:
        columns: The fields, as [T, B, ...] arrays.
        state_before: The recurrent state from before the first step, [B, ...], or None.
        states_after: The recurrent state that goes with each `next_obs`, [T, B, ...].
        scaled_reward: The rewards as the policy's `return_moments` scale them, if that is done.
    """

    columns: Tree
    state_before: Tree | None
    states_after: Tree
    scaled_reward: Array | None = None


def check_field_names(of_policy: Set[str], of_info: Set[str]) -> None:
    """Refuses fields of a policy or of an environment's info that would replace another."""
    if clashes := of_policy & _RESERVED_FIELDS:
        raise MillpondError(f'the policy records "{min(clashes)}", a field that the actor fills')
    if clashes := (of_info & _ACTOR_FIELDS) or (of_info & of_policy):
        raise ConfigError(f'env.record_info has "{min(clashes)}", another field\'s name')


def step_fields(obs: Tree, action: Tree, step: Step, first: Flags) -> dict[str, Tree]:
    """Returns the fields of one step, except for those that a policy adds. Each is [B, ...]."""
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
    """Cuts a driver's steps into chunks, checks them, and adds the fields that are derived.

    Args:
        driver: Takes the steps.
        replays: Whether a table will serve the steps more than once.
    """

    def __init__(self, driver: Driver, replays: bool = False) -> None:
        self._driver = driver
        self._recorder = Recorder()
        self._running_returns = np.zeros(driver.vector.lanes)  # They are discounted.
        spaces = driver.vector.spaces
        settings = driver.policy.settings
        # A table that a run of version 1 has filled lacks the fields that have been added since.
        self._has_new_fields = settings.compat_version > 1
        self._keeps_unscaled_reward = replays and self._has_new_fields
        self._observation_checks = ObservationChecks(spaces.observation, settings, log.warning)
        self._checks = ChunkChecks(
            choices=masked_choices(spaces, settings.action_mask),
            conditions=condition_entries(spaces.observation, settings),
        )

    def collect(self, length: int) -> tuple[Tree, Tree | None]:
        """Takes the next `length` steps of every lane.

        Returns:
            The steps as [T, B, ...] columns, and the recurrent state from before them, [B, ...].
            The state is None for a policy with no memory.

        Raises:
            ChunkError: The steps fail one of the `ChunkChecks`.
            EnvError: The environment failed.
            MillpondError: Two fields have one name, or a field is missing from some steps.
        """
        driver = self._driver
        columns, state_before, states_after, scaled_reward = self._take_steps(length)
        self._observation_checks.check_chunk(columns)
        self._checks.check(columns, flatten(map_tree(_as_numbers, states_after)))

        ended = columns["terminated"] | columns["truncated"]
        columns.setdefault("raw_reward", columns["reward"])
        if not self._has_new_fields:
            columns.pop(GAME_CONTINUES, None)
        columns["config_hash"] = np.full(ended.shape, driver.vector.identity.config_hash, np.uint64)
        if "value" in columns and "next_value" not in columns:
            columns["next_value"] = self._next_values(columns, ended, states_after)
        if driver.policy.return_moments is not None:
            self._normalize_rewards(columns, ended, scaled_reward)
        return columns, state_before

    def _take_steps(self, length: int) -> RawChunk:
        driver = self._driver
        recurrent = has_state(driver.state)
        state_before = map_tree(torch.clone, driver.state) if recurrent else None
        self._recorder.start(length)
        states = []
        for _ in range(length):
            obs, first, action, fields, state_after, step = self._move()
            check_field_names(of_policy=fields.keys(), of_info=step.info.keys())
            self._recorder.add(step_fields(obs, action, step, first) | fields)
            if driver.vector.info_log.keys:
                driver.vector.info_log.count(games_over(step))
            if recurrent:
                states.append(map_tree(torch.clone, state_after))
        states_after = map_tree(lambda *rows: torch.stack(rows), *states) if recurrent else {}
        return RawChunk(self._recorder.columns(), state_before, states_after)

    def _move(self) -> Move:
        try:
            return self._driver.move()
        except EnvError:
            # If an action was not finite, an observation is the likeliest cause.
            every_lane = np.ones(self._driver.vector.lanes, bool)
            self._observation_checks.check_acted_on(self._driver.obs, every_lane)
            raise

    def _next_values(self, columns: Tree, ended: Array, states_after: Tree) -> Array:
        """Returns the value of each `next_obs`, [T, B].

        For most steps that is the value of the following step. Those that end an episode or the
        chunk have none, so they go through the policy together in one more pass.
        """
        next_value: Array = np.roll(columns["value"], -1, axis=0)
        missing = ended.copy()
        missing[-1] = True
        obs = map_tree(lambda leaf: leaf[missing], columns["next_obs"])
        # A final observation whose value is never used may hold what a network cannot take. The
        # one before it stands in for it.
        unused = columns["terminated"] | (columns.get("censored", 0) != 0)
        void = unused[missing] & self._observation_checks.are_unusable(obs)
        if void.any():
            for path, leaf in flatten(obs).items():
                leaf[void] = at(columns["obs"], path)[missing][void]
        state = self._driver.state
        if has_state(state):
            state = map_tree(lambda rows: rows[torch.from_numpy(missing)], states_after)
        next_value[missing] = self._driver.value(obs, state)
        return next_value

    def _normalize_rewards(self, columns: Tree, ended: Array, scaled: Array | None) -> None:
        """Scales the rewards, and records the discounted returns that learners fit the scale to."""
        policy = self._driver.policy
        assert policy.return_moments is not None
        raw = columns["reward"]
        # A reward is discounted to its action's first tick, so the next lies `ticks` further on.
        decay = policy.settings.reward_gamma ** columns.get("ticks", np.ones(raw.shape))
        restarts = ended | columns.get("skip", False)
        discounted = np.empty(raw.shape, np.float32)
        for t in range(len(raw)):
            running = self._running_returns + raw[t]
            discounted[t] = running
            self._running_returns = np.where(restarts[t], 0.0, decay[t] * running)
        columns["discounted_return"] = discounted
        if self._keeps_unscaled_reward:
            columns[UNSCALED_REWARD] = raw.astype(np.float32)
        if scaled is None:
            moments = policy.return_moments
            on_device = to_tensor(raw.astype(np.float32)).to(moments.mean.device)
            scaled = to_numpy(moments.scale(on_device))
        # Clipping must not hide an infinite reward from the check that refuses it.
        columns["reward"] = np.where(np.isfinite(raw), scaled, raw)


def _as_numbers(state: torch.Tensor) -> Array:
    """Returns a tensor as an array that NumPy can compute with, which rules out bfloat16."""
    return to_numpy(state.float() if state.dtype == torch.bfloat16 else state)
