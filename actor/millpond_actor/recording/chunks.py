"""The fields of an actor's chunks: those that are recorded, and those that are derived."""

import logging
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

import numpy as np
import torch

from millpond_actor.checks.chunks import ChunkChecks
from millpond_actor.checks.observations import ObservationChecks, last_of_their_lanes
from millpond_actor.checks.simulator import StepChecks
from millpond_actor.recording.uploads import UploadedObservations
from millpond_actor.stepping.acting import Acting, to_tensors
from millpond_actor.vectors.base import Flags, Step, Vector
from millpond_core.data.arrays import Array, to_numpy, widened
from millpond_core.data.chunk import UNSCALED_REWARD
from millpond_core.data.placed import assign, picked
from millpond_core.data.tree import Tree, at, flatten, map_tree, nest
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.base import has_state
from millpond_core.policies.spaces.inputs import condition_entries, masked_choices
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.run_info import Total
from millpond_core.tensors.transfer import to_host

log = logging.getLogger("millpond")

# Neither a policy nor an environment's info may give these fields.
_ACTOR_FIELDS = frozenset(
    {"obs", "next_obs", "action", "reward", "terminated", "truncated", "skip", "next_value"}
    | {"discounted_return", "seed", "config_hash", UNSCALED_REWARD}
)
# An environment's info may give these, but a policy may not.
_ENV_FIELDS = frozenset({"raw_reward", "episode_id", "episode_start", "ticks", "censored"})
_RESERVED_FIELDS = _ACTOR_FIELDS | _ENV_FIELDS
# Of a tensor simulator's fields, these need not visit the host.
_MAY_STAY_ON_GPU = ("obs", "next_obs", "action")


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


class Credit(NamedTuple):
    """What a learner's tables allow.

    Attributes:
        length: The steps of each lane.
        version: That of the policy to take them with.
        shares_gpu: Whether tensors on the policy's device reach the tables without leaving it.
    """

    length: int
    version: int
    shares_gpu: bool = False


class Collected(NamedTuple):
    """A chunk that is ready to be written.

    Attributes:
        columns: Its steps, [T, B, ...].
        state: The recurrent state from before them, [B, ...], or None for a policy with no memory.
        totals: What was logged during them.
        first_versions: The version that chose each lane's first action, if any is an earlier one.
    """

    columns: Tree
    state: Tree | None
    totals: dict[str, Total]
    first_versions: Sequence[int] = ()


class ChunkFinisher:
    """Checks one policy's chunks, in order, and adds the fields that are derived.

    Args:
        vector: The vector that the steps are from.
        spaces: Those of the policy's lanes.
        acting: The policy.
        replays: Whether a table will serve the steps more than once.
        complete: Completes a chunk's arrays, and returns any entries of `info` that they lack.
    """

    def __init__(
        self,
        vector: Vector,
        spaces: Spaces,
        acting: Acting,
        replays: bool,
        complete: Callable[[Tree], dict[str, Tree]] = lambda columns: {},
    ) -> None:
        self._acting = acting
        self._complete = complete
        self._config_hash = vector.identity.config_hash
        self._running_returns = np.zeros(acting.lanes)  # They are discounted.
        settings = acting.policy.settings
        self._keeps_unscaled_reward = replays and settings.scale_rewards_when == "drawn"
        self.observation_checks = ObservationChecks(spaces.observation, settings, log.warning)
        self._step_checks = StepChecks(vector, spaces, settings, log.warning)
        self._checks = ChunkChecks(
            choices=masked_choices(spaces, settings.action_mask),
            conditions=condition_entries(spaces.observation, settings),
        )

    def finish(
        self,
        chunk: dict[str, Tree],
        policy_fields: Set[str],
        on_gpu: bool = False,
        uploads: UploadedObservations | None = None,
    ) -> tuple[Tree, Tree | None]:
        """Returns a chunk's columns, and its recurrent state or None.

        Args:
            chunk: The steps' `columns`, the `state_before` them, and the `states_after` each, which
                go with `next_obs` and are from before any reset.
            policy_fields: The names of the columns that the policy has given.
            on_gpu: Whether what is on the policy's GPU may stay there.
            uploads: The observations that were uploaded to it, unless the simulator is there too.

        Raises:
            ChunkError: The steps fail one of the `ChunkChecks`.
        """
        acting = self._acting
        columns, states_after = chunk["columns"], chunk["states_after"]
        needs_values = "value" in columns
        if needs_values and isinstance(columns["terminated"], torch.Tensor):
            # Finding the steps that need it would wait for the GPU, so all get their value now.
            chunk["final_values"] = acting.values_of_steps(columns["next_obs"], states_after)
        if (moments := acting.policy.return_moments) is not None:
            reward = to_tensors(columns["reward"]).to(acting.device, torch.float32, True)
            chunk["scaled_reward"] = moments.scale(reward)

        staying = {}
        state_on_gpu = chunk.pop("state_before") if on_gpu else None
        if on_gpu and not uploads:
            staying = {name: columns[name] for name in _MAY_STAY_ON_GPU}
        chunk, is_sound = self._fetched_for_checks(chunk) if staying else (_fetched(chunk), False)
        columns, states_after = (
            map_tree(to_numpy, chunk[key]) for key in ("columns", "states_after")
        )
        if not is_sound:
            self.observation_checks.check_chunk(columns)
        info = self._complete(columns)
        check_field_names(of_policy=policy_fields, of_info=info.keys())
        columns |= info
        self._checks.check(columns, flatten(map_tree(widened, states_after)))
        self._step_checks.check_chunk(columns)

        if uploads:
            staying = uploads.columns(columns)
        ended = columns["terminated"] | columns["truncated"]
        columns.setdefault("raw_reward", columns["reward"])
        columns["config_hash"] = np.full(ended.shape, self._config_hash, np.uint64)
        if needs_values:
            final_values = chunk.get("final_values")
            columns["next_value"] = self._next_values(
                columns, staying, ended, states_after, final_values
            )
        if moments is not None:
            self._normalize_rewards(columns, ended, to_numpy(chunk["scaled_reward"]))
        state = chunk.get("state_before", state_on_gpu)
        return columns | staying, state if state is not None and has_state(state) else None

    def _fetched_for_checks(self, chunk: Tree) -> tuple[Tree, bool]:
        """Fetches what the host reads of a chunk on a GPU, and says if the rest has proved sound.

        If it has not, the whole chunk is fetched, so that the host can name the fault.
        """
        columns = chunk["columns"]
        numbers = flatten({"action": columns["action"], "state": chunk["states_after"]}).values()
        doubts = [~each.isfinite().all() for each in numbers if each.is_floating_point()]
        doubts += self.observation_checks.doubts(columns)
        read = {name: each for name, each in columns.items() if name not in _MAY_STAY_ON_GPU}
        read |= nest({path: at(columns, path) for path in self._checks.reads})
        flags = {"doubts": torch.stack(doubts)} if doubts else {}
        small = _fetched(chunk | {"columns": read, "states_after": {}} | flags)
        return (_fetched(chunk), False) if flags and small["doubts"].any() else (small, True)

    def _next_values(
        self,
        columns: Tree,
        on_gpu: Tree,
        ended: Array,
        states_after: Tree,
        known: torch.Tensor | None,
    ) -> Array:
        """Returns the value of each `next_obs`, [T, B].

        For most steps that is the value of the following step. Those that end an episode or the
        chunk have none, so they go through the policy together, unless their values are `known`.
        They are taken from the columns `on_gpu`, if there are any.
        """
        next_value: Array = np.roll(columns["value"], -1, axis=0)
        missing = ended | last_of_their_lanes(columns)
        if known is not None:
            return np.where(missing, to_numpy(known), next_value)
        obs = map_tree(lambda leaf: leaf[missing], columns["next_obs"])
        # A final observation whose value is never used may hold what a network cannot take. The
        # one before it stands in for it.
        unused = columns["terminated"] | (columns.get("censored", 0) != 0)
        void = unused[missing] & self.observation_checks.are_unusable(obs)
        steps, lanes = missing.nonzero()
        if on_gpu:
            obs = map_tree(lambda leaf: picked(leaf, steps, lanes), on_gpu["next_obs"])
        if void.any():
            for path, leaf in flatten(obs).items():
                acted_on = at((on_gpu or columns)["obs"], path)
                assign(leaf, np.flatnonzero(void), picked(acted_on, steps[void], lanes[void]))
        state = map_tree(lambda rows: rows[missing], states_after)
        next_value[missing] = to_numpy(self._acting.value(obs, state))
        return next_value

    def _normalize_rewards(self, columns: Tree, ended: Array, scaled: Array) -> None:
        """Scales the rewards, and records the discounted returns that learners fit the scale to."""
        policy = self._acting.policy
        raw = columns["reward"]
        # A reward is discounted to its action's first tick, so the next lies `ticks` further on.
        decay = policy.settings.reward_gamma ** columns.get("ticks", np.ones(raw.shape))
        skipped = columns.get("skip", np.zeros_like(ended))
        discounted = np.empty(raw.shape, np.float32)
        for t in range(len(raw)):
            running = self._running_returns + raw[t]
            discounted[t] = running
            following = np.where(ended[t], 0.0, decay[t] * running)
            self._running_returns = np.where(skipped[t], self._running_returns, following)
        columns["discounted_return"] = discounted
        if self._keeps_unscaled_reward:
            columns[UNSCALED_REWARD] = raw.astype(np.float32)
        # Clipping must not hide an infinite reward from the check that refuses it.
        columns["reward"] = np.where(np.isfinite(raw), scaled, raw)


def _fetched(tree: Tree) -> Tree:
    """Returns the tree with its tensors on the host, after one wait for the device."""
    tensors = [leaf for leaf in flatten(tree).values() if isinstance(leaf, torch.Tensor)]
    copies = iter(to_host(tensors))
    return map_tree(lambda leaf: next(copies) if isinstance(leaf, torch.Tensor) else leaf, tree)
