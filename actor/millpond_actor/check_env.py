"""Tries an environment with random actions, to find what would spoil a run."""

import copy
import hashlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from millpond_actor.checks.chunks import ChunkChecks
from millpond_actor.checks.observations import ObservationChecks
from millpond_actor.checks.simulator import StepChecks, check_before_steps
from millpond_actor.heartbeat import Heartbeat
from millpond_actor.recording.chunks import check_field_names, step_fields
from millpond_actor.stepping.driver import call_env
from millpond_actor.stepping.recorder import Recorder
from millpond_actor.vectors.base import (
    Flags,
    Snapshot,
    Step,
    Vector,
    copied,
    games_over,
    raw_rewards,
    real_lanes,
    took_seeds,
)
from millpond_actor.vectors.info_log import means
from millpond_core.data.arrays import Array
from millpond_core.data.chunk import Chunk
from millpond_core.data.seeding import seed_globals
from millpond_core.data.tree import KeyPath, Tree, at, flatten, map_tree, nest
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import PolicySettings
from millpond_core.policies.spaces.entries import entries, real_bounds
from millpond_core.policies.spaces.inputs import (
    condition_entries,
    describe_inputs,
    masked_choices,
)

_PLAYS = 4
_SEED_SPACING = 2**24  # The seeds of two plays lie this far apart.
_COMPARED_LANES = 64  # Hashing takes a call for each lane, and this many are enough to tell.
_COMPARED_STEPS = 32  # Episodes are compared by this many of their first steps.
# Episodes are said to repeat only if this many pairs are equal. In a game with just two levels,
# that would happen by chance once in 4,096 checks.
_LEAST_PAIRS = 12


class _Play:
    """The episodes that followed one reset of the vector.

    Attributes:
        digests: For each lane that is compared, a hash of the first steps of each of its episodes.
        returns: The game's own returns of the episodes that have ended.
        positions: How many steps each lane has taken in its present episode.
    """

    def __init__(self, lanes: int, length: int) -> None:
        self.digests: list[list[bytes]] = [[] for _ in range(min(lanes, _COMPARED_LANES))]
        self.returns: list[float] = []
        self.positions: Array = np.zeros(lanes, int)
        self._last_compared = min(length, _COMPARED_STEPS) - 1
        self._hashes = [hashlib.sha256() for _ in self.digests]
        self._running_returns = np.zeros(lanes)

    def add(self, obs: Tree, step: Step) -> None:
        real = real_lanes(step)
        ended = step.terminated | step.truncated
        self._hash(obs, step, real, ended)
        self._running_returns += raw_rewards(step)
        over = games_over(step)
        self.returns += self._running_returns[over].tolist()
        self._running_returns[over] = 0
        self.positions = np.where(ended, 0, self.positions + real)

    def first_digests(self) -> list[bytes | None]:
        """Returns the hash of each lane's first episode."""
        return [digests[0] if digests else None for digests in self.digests]

    def _hash(self, obs: Tree, step: Step, real: Flags, ended: Flags) -> None:
        columns = [*flatten(obs).values(), *flatten(step.next_obs).values(), step.reward]
        compared = real & (self.positions < _COMPARED_STEPS)
        for lane in np.flatnonzero(compared[:_COMPARED_LANES]):
            for column in columns:
                self._hashes[lane].update(column[lane].tobytes())
            if ended[lane] or self.positions[lane] == self._last_compared:
                self.digests[lane].append(self._hashes[lane].digest())
                self._hashes[lane] = hashlib.sha256()


class EnvCheck:
    """Plays a vector with random actions, and reports on it.

    An action depends only on the step's position in its episode, and on the action mask. So two
    episodes differ only if the environment makes them differ.

    Attributes:
        problems: The faults that would spoil a run.
        notes: What is odd, but may be meant.
    """

    def __init__(self, vector: Vector, policy: PolicySettings, allows_obs_statistics: bool) -> None:
        self.problems: list[str] = []
        self.notes: list[str] = []
        self._vector = vector
        self._policy = policy
        self._allows_obs_statistics = allows_obs_statistics
        self._steps = 0
        self._step_bytes = 0
        self._ticks = 0
        self._seconds = 0.0
        self._choices = masked_choices(vector.spaces, policy.action_mask)
        self._conditions = condition_entries(vector.spaces.observation, policy)
        self._inputs = describe_inputs(vector.spaces, policy)
        self._step_checks = StepChecks(vector, vector.spaces, policy, self._note)
        self._observation_checks = ObservationChecks(vector.spaces.observation, policy, self._note)
        self._recorder = Recorder()
        self._heartbeat = Heartbeat()
        self._actions_by_position: dict[KeyPath, Array] = {}

    def run(self, steps: int) -> dict[str, Any]:
        """Takes `steps` steps of each lane, then a few short plays, and returns the report."""
        vector = self._vector
        short = min(steps, _COMPARED_STEPS)
        lengths = [steps] + [short] * (_PLAYS - 1)
        plays: list[_Play] = []
        abilities: dict[str, bool] = {}
        self._actions_by_position = _random_actions(
            vector.spaces.action, max(steps, _COMPARED_STEPS)
        )
        try:
            check_before_steps(
                vector, vector.spaces, self._policy, self._allows_obs_statistics, self._note
            )
            make_policy(self._policy, vector.spaces)  # This refuses spaces that do not suit it.
            plays = [self._play(n * _SEED_SPACING, length) for n, length in enumerate(lengths)]
            self._look_for_repeats(plays)
            self.notes += vector.info_log.describe_missing()
            if self._play(seed=0, length=short).first_digests() != plays[0].first_digests():
                self._note(
                    "the same seeds and actions gave different episodes; if the environment learns "
                    "or adapts as it goes, a saved policy will not have that state"
                )
            abilities["state_hash"] = _is_supported(vector.state_hash)
            abilities["snapshots"] = _is_supported(
                lambda: self._check_snapshots(with_hashes=abilities["state_hash"])
            )
        except MillpondError as error:
            self.problems.append("\n".join([str(error), *getattr(error, "__notes__", ())]))
        returns = plays[0].returns if plays else []
        if plays and not returns:
            self.notes.append(f"no episode ended in {steps} steps of a lane")
        return {
            **vector.identity._asdict(),
            "lanes": vector.lanes,
            "observation": self._inputs,
            "action": str(vector.spaces.action),
            "steps_per_second": self._steps / self._seconds if self._seconds else None,
            "ticks_per_step": self._ticks / self._steps if self._steps else None,
            "bytes_per_step": self._step_bytes,
            "episodes": len(returns),
            "mean_return": float(np.mean(returns)) if returns else None,
            "info": means(vector.info_log.take()),
            "abilities": abilities,
            "problems": self.problems,
            "notes": self.notes,
        }

    def _play(self, seed: int, length: int) -> _Play:
        """Resets the vector, takes `length` steps, and checks them as an actor would."""
        vector = self._vector
        seed_globals(seed)
        obs = copied(call_env(self._heartbeat, vector.reset, seed))
        checks = ChunkChecks(self._choices, self._conditions)
        play = _Play(vector.lanes, length)
        turn: Tree = None
        for t in range(length):
            if t % _COMPARED_STEPS == 0:
                self._recorder.start(min(_COMPARED_STEPS, length - t))
            action = self._choose(obs, play.positions)
            # In a game in turns, a step that ends now has the action of its agent's last turn.
            acting, chosen = vector.acting, {"obs": obs, "action": action}
            turn = map_tree(partial(_where, acting), chosen, turn or chosen)
            started = time.perf_counter()
            step = call_env(self._heartbeat, vector.step, action)
            self._seconds += time.perf_counter() - started
            check_field_names(of_policy=set(), of_info=step.info.keys())
            vector.info_log.count(games_over(step))
            if (real := real_lanes(step)).any():
                first = play.positions == 0
                self._recorder.add(step_fields(turn["obs"], turn["action"], step, first))
            ends_a_chunk = (t + 1) % _COMPARED_STEPS == 0 or t + 1 == length
            if ends_a_chunk and (columns := self._recorder.columns()):
                self._observation_checks.check_chunk(columns)
                self._step_checks.check_chunk(columns)
                chunk = Chunk.of(columns)  # This makes the checks that hold for every writer.
                self._step_bytes = chunk.spec.step_bytes
                checks.check(columns, states={})
            self._steps += int(real.sum())
            self._ticks += int(np.where(real, step.info.get("ticks", 1), 0).sum())
            play.add(turn["obs"], step)
            obs = copied(step.obs)
        return play

    def _choose(self, obs: Tree, positions: Array) -> Tree:
        """Returns each lane's action: the one for its position, or the next that a mask allows."""
        action = {path: each[positions] for path, each in self._actions_by_position.items()}
        for choice in self._choices:
            masks = np.split(at(obs, choice.mask) != 0, np.cumsum(choice.sizes)[:-1], axis=1)
            chosen = action[choice.action].reshape(len(positions), -1)  # It is a view.
            for n, (mask, start) in enumerate(zip(masks, choice.starts, strict=True)):
                chosen[:, n] = _next_allowed(chosen[:, n] - start, mask) + start
        return nest(action)

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _look_for_repeats(self, plays: list[_Play]) -> None:
        first_episodes = list(zip(*(play.first_digests() for play in plays), strict=True))
        all_alike = len({digest for lane in first_episodes for digest in lane}) == 1
        if _all_repeat(first_episodes) and all_alike and took_seeds(self._vector):
            self._note(
                "reset() takes its seed, yet all episodes are alike: the game is deterministic"
            )
            return
        if _all_repeat(first_episodes) and self._vector.agents > 1:
            self._note("the same actions give the same game whatever the seed: it has no chance")
            return
        if _all_repeat(first_episodes):
            cause = "whatever the seed: reset() must use the seed that it is given"
        elif _all_repeat(plays[0].digests):
            cause = "once it has started: each reset must draw a new episode"
        else:
            return
        self.problems.append(f"episodes repeat. A lane plays the same one {cause}")

    def _check_snapshots(self, with_hashes: bool) -> None:
        snapshot = self._vector.clone_state()
        if self._replay(snapshot, with_hashes) != self._replay(snapshot, with_hashes):
            self.problems.append(
                "after restore_state the same actions lead elsewhere: the snapshot lacks some state"
            )

    def _replay(self, snapshot: Snapshot, with_hashes: bool) -> list[Any]:
        """Restores a snapshot, takes some steps, and returns all that they showed."""
        vector = self._vector
        obs = vector.restore_state(snapshot)
        seen = []
        for t in range(_COMPARED_STEPS):
            step = vector.step(self._choose(obs, np.full(vector.lanes, t)))
            obs = step.obs
            seen.append([column.tobytes() for column in (*flatten(obs).values(), step.reward)])
            if with_hashes:
                seen.append(vector.state_hash())
        return seen


def _where(lanes: Flags, chosen: Array, otherwise: Array) -> Array:
    return np.where(lanes.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, otherwise)


def _random_actions(space: spaces.Space[Any], count: int) -> dict[KeyPath, Array]:
    """Returns [count, ...] draws of each entry of an action space."""
    draws = {}
    for seed, (path, entry) in enumerate(entries(space).items()):
        if isinstance(entry, spaces.Box) and not np.isfinite(real_bounds(entry)).all():
            entry = spaces.Box(*real_bounds(entry), dtype=np.float64)
        entry = copy.deepcopy(entry)
        entry.seed(seed)
        draws[path] = np.array([entry.sample() for _ in range(count)])
    return draws


def _next_allowed(wanted: Array, allowed: Flags) -> Array:
    """Returns each lane's first allowed option, counting round from the one that it `wanted`."""
    size = allowed.shape[1]
    distance = (np.arange(size) - wanted[:, None]) % size
    return np.asarray(np.where(allowed, distance, size).argmin(1))


def _all_repeat(digests_by_lane: Sequence[Sequence[bytes | None]]) -> bool:
    """Returns whether each lane's episodes are all alike, and there are enough of them to tell."""
    pairs = sum(max(len(digests) - 1, 0) for digests in digests_by_lane)
    return pairs >= _LEAST_PAIRS and all(len(set(digests)) <= 1 for digests in digests_by_lane)


def _is_supported(attempt: Callable[[], object]) -> bool:
    """Makes an attempt, and returns False if the environment lacks a method that it needs."""
    try:
        attempt()
    except ConfigError:
        return False
    return True
