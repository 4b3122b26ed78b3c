"""Trying an environment with random actions, to find what would spoil a run."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from millpond_actor.checks import ChunkChecks
from millpond_actor.rollout import row_of
from millpond_actor.vectors.base import Vector, copied
from millpond_core.chunk import Chunk
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.inputs import body_sets, entries, masked_choices
from millpond_core.policies.settings import PolicySettings
from millpond_core.tree import Tree, at, dotted, flatten, map_tree, nest

_RESETS = 4
_COMPARED_STEPS = 32  # of each episode
_LEAST_PAIRS = 12  # of a game with two levels, all these would be equal once in 4,096 trials


@dataclass
class _Play:
    """What followed one reset."""

    digests: list[list[bytes]]  # by lane, of each episode's first steps
    returns: list[float] = field(default_factory=list)


class Trial:
    """An action depends only on the step's place in its episode, and on the mask. So episodes
    differ only if the environment makes them differ.
    """

    def __init__(self, vector: Vector, policy: PolicySettings) -> None:
        self.problems: list[str] = []
        self.notes: list[str] = []
        self._vector, self._policy = vector, policy
        self._steps = self._ticks = 0
        self._seconds = 0.0
        vector.spaces.to_json()
        self._choices = masked_choices(vector.spaces, policy.action_mask)
        named = getattr(policy, "conditions", ())
        self._conditions = entries(vector.spaces.observation, named, "policy.conditions")
        self._plans: list[Tree] = []
        vector.spaces.action.seed(0)

    def run(self, steps: int) -> dict[str, Any]:
        """Takes `steps` steps of each lane, and a few more."""
        vector, plays = self._vector, list[_Play]()
        lengths = [steps, *[min(steps, _COMPARED_STEPS)] * (_RESETS - 1)]
        abilities: dict[str, bool] = {}
        try:
            plays = [self._play(n * 2**24, length) for n, length in enumerate(lengths)]
            self._look_for_repeats(plays)
            if _firsts(self._play(0, lengths[-1])) != _firsts(plays[0]):
                self.notes.append("the same seeds and actions gave different episodes")
            abilities["state_hash"] = self._can(vector.state_hash)
            abilities["snapshots"] = self._can(lambda: self._replay(abilities["state_hash"]))
        except MillpondError as error:
            self.problems.append("\n".join([str(error), *getattr(error, "__notes__", ())]))
        returns = plays[0].returns if plays else []
        if plays and not returns:
            self.notes.append(f"no episode ended in {steps} steps of a lane")
        return {
            **vector.identity._asdict(),
            "lanes": vector.lanes,
            "observation": self._describe_observation(),
            "action": str(vector.spaces.action),
            "steps_per_second": self._steps / self._seconds if self._seconds else None,
            "ticks_per_step": self._ticks / self._steps if self._steps else None,
            "episodes": len(returns),
            "mean_return": float(np.mean(returns)) if returns else None,
            "abilities": abilities,
            "problems": self.problems,
            "notes": self.notes,
        }

    def _play(self, seed: int, length: int) -> _Play:
        vector, lanes = self._vector, self._vector.lanes
        obs, checks = copied(vector.reset(seed)), ChunkChecks(self._choices, self._conditions)
        play, hashes = _Play([[] for _ in range(lanes)]), [hashlib.sha256() for _ in range(lanes)]
        place, total, rows = np.zeros(lanes, int), np.zeros(lanes), []
        for t in range(length):
            self._check_inside(obs)
            action = self._choose(obs, place)
            started = time.perf_counter()
            step = vector.step(action)
            self._seconds += time.perf_counter() - started
            self._check_inside(step.next_obs)
            real = np.ones(lanes, bool) if step.skip is None else ~step.skip
            ended = step.terminated | step.truncated
            rows.append(copied(row_of(obs, action, step, place == 0)))
            if len(rows) == _COMPARED_STEPS or t == length - 1:
                columns, rows = map_tree(lambda *each: np.stack(each), *rows), []
                Chunk.of(columns)
                checks.check(columns, {})
            self._steps += int(real.sum())
            self._ticks += int((real * step.info.get("ticks", 1)).sum())
            seen = [*flatten(obs).values(), *flatten(step.next_obs).values(), step.reward]
            for lane in np.flatnonzero(real & (place < _COMPARED_STEPS)):
                hashes[lane].update(b"".join(each[lane].tobytes() for each in seen))
                if ended[lane] or place[lane] == min(length, _COMPARED_STEPS) - 1:
                    play.digests[lane].append(hashes[lane].digest())
                    hashes[lane] = hashlib.sha256()
            total += np.where(real, step.info.get("raw_reward", step.reward), 0)
            play.returns += total[ended].tolist()
            place, total, obs = (place + real) * ~ended, np.where(ended, 0, total), copied(step.obs)
        return play

    def _choose(self, obs: Tree, place: Any) -> Tree:
        while len(self._plans) <= place.max():
            self._plans.append(self._vector.spaces.action.sample())
        flat = flatten(map_tree(lambda *each: np.array(each), *(self._plans[n] for n in place)))
        for choice in self._choices:
            allowed = np.split(at(obs, choice.mask) != 0, np.cumsum(choice.sizes)[:-1], axis=1)
            wished = flat[choice.action].reshape(len(place), -1)
            for n, (mask, start) in enumerate(zip(allowed, choice.starts, strict=True)):
                # The first that is allowed, counting round from the one wished for.
                distance = (np.arange(mask.shape[1]) - (wished[:, n, None] - start)) % mask.shape[1]
                wished[:, n] = np.where(mask, distance, mask.shape[1]).argmin(1) + start
        return nest(flat)

    def _check_inside(self, obs: Tree) -> None:
        leaves, observation = flatten(obs), self._vector.spaces.observation
        sets = body_sets(observation, getattr(self._policy, "sets", {}))
        masks = {path: mask for mask, members in sets.items() for path in members}
        for path, space in flatten(observation).items():
            values, live = leaves[path], leaves[masks[path]] != 0 if path in masks else ...
            low = getattr(space, "low", getattr(space, "start", 0))
            count = getattr(space, "nvec", space.n if isinstance(space, spaces.Discrete) else 2)
            high = space.high if isinstance(space, spaces.Box) else low + count - 1
            name = f'observation "{dotted(path)}"' if path else "the observation"
            if not np.isfinite(values)[live].all():
                raise MillpondError(f"{name} holds a number that is not finite")
            if ((values < low) | (values > high))[live].any():
                self.notes += {f"{name} leaves its space, {space}"} - {*self.notes}

    def _look_for_repeats(self, plays: list[_Play]) -> None:
        after_resets = list(zip(*map(_firsts, plays), strict=True))
        for episodes, cause in (
            (after_resets, "whatever the seed: reset() must use the seed that it is given"),
            (plays[0].digests, "once it has started: each reset must draw a new episode"),
        ):
            pairs = sum(max(len(lane) - 1, 0) for lane in episodes)
            if pairs >= _LEAST_PAIRS and all(len(set(lane)) <= 1 for lane in episodes):
                self.problems.append(f"episodes repeat. A lane plays the same one {cause}")
                return

    def _replay(self, hashed: bool) -> None:
        vector, runs = self._vector, []
        snapshot = vector.clone_state()
        for _ in range(2):
            obs, seen = vector.restore_state(snapshot), []
            for t in range(_COMPARED_STEPS):
                step = vector.step(self._choose(obs, np.full(vector.lanes, t)))
                obs = step.obs
                seen.append([each.tobytes() for each in (*flatten(obs).values(), step.reward)])
                seen.append(vector.state_hash() if hashed else [])
            runs.append(seen)
        if runs[0] != runs[1]:
            self.problems.append(
                "after restore_state the same actions lead elsewhere: the snapshot lacks some state"
            )

    def _can(self, attempt: Callable[[], object]) -> bool:
        try:
            attempt()
        except ConfigError:
            return False
        return True

    def _describe_observation(self) -> dict[str, str]:
        observation, policy = self._vector.spaces.observation, self._policy
        roles = {choice.mask: "an action mask" for choice in self._choices}
        for mask, members in body_sets(observation, getattr(policy, "sets", {})).items():
            roles |= dict.fromkeys(members, f'a set, masked by "{dotted(mask)}"')
        secret = entries(observation, getattr(policy, "critic_only", ()), "policy.critic_only")
        roles |= dict.fromkeys(secret, "for the critic only")
        roles |= dict.fromkeys(self._conditions, "a condition, for the critic only")
        return {
            dotted(("obs", *path)): f"{space.dtype}{list(space.shape)}"
            + (f", {roles[path]}" if path in roles else "")
            for path, space in flatten(observation).items()
        }


def _firsts(play: _Play) -> list[bytes | None]:
    return [lane[0] if lane else None for lane in play.digests]
