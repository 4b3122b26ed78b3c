"""Seeing past an environment's Gymnasium wrappers, to the game's own score and to their state.

Wrappers may clip or shape the rewards that are trained on, and end an episode at each lost life.
The returns that Millpond reports are still the game's own, over whole games.
"""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import vector, wrappers

from millpond_actor.timed import TimedActions
from millpond_core.data.arrays import Array

Env = gymnasium.Env[Any, Any]
VectorEnv = vector.VectorEnv[Any, Any, Any]

OBSERVATION_STATISTICS = "obs_rms"
REWARD_STATISTICS = "return_rms"
STATISTICS = (OBSERVATION_STATISTICS, REWARD_STATISTICS)
"""The attributes in which NormalizeObservation, NormalizeReward and their like keep their state."""

# A wrapper with one of these as its `step` changes no reward, or gives `raw_reward` in its info.
_STEPS_THAT_KEEP_THE_SCORE = {
    each.step
    for each in (
        *(gymnasium.Wrapper, gymnasium.ObservationWrapper, gymnasium.ActionWrapper),
        *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, TimedActions),
        *(vector.VectorWrapper, vector.VectorObservationWrapper, vector.VectorActionWrapper),
    )
}
_SCOREKEEPERS = (wrappers.RecordEpisodeStatistics, wrappers.vector.RecordEpisodeStatistics)


class Transparent:
    """Lets a wrapper of ours stand among a user's, by passing attributes on to the inner one."""

    env: Any

    def __getattr__(self, name: str) -> Any:
        if "env" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name in vars(self) or hasattr(type(self), name) or "env" not in vars(self)
        if is_ours or name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self.env, name, value)


class ScoreMeter(Transparent, gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds up the rewards of the environment inside it, and notices when that is reset."""

    _score = 0.0
    _was_reset = False

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._score += np.asarray(result[1]).item()
        return result

    def reset(self, **keywords: Any) -> Any:
        self._score = 0.0
        self._was_reset = True
        return self.env.reset(**keywords)

    def take_score(self) -> float:
        """Returns the rewards since the last call. A wrapper may take several steps for one."""
        score, self._score = self._score, 0.0
        return score

    def was_reset_since_last_asked(self) -> bool:
        """Tells whether a new game has started since the last call."""
        was_reset, self._was_reset = self._was_reset, False
        return was_reset


class VectorScoreMeter(Transparent, vector.VectorWrapper):
    """Adds up the rewards of each lane of the vector inside it."""

    _score: Any = 0.0

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self._score = self._score + np.asarray(result[1], np.float64)
        return result

    def take_score(self) -> Array:
        score, self._score = self._score, 0.0
        return np.asarray(score)


def insert_meter(env: Any) -> Any:
    """Puts a meter under the wrappers of an environment or a vector, and returns it.

    A `RecordEpisodeStatistics` shows which rewards its author takes for the score, so the meter
    goes under the innermost of those if there is one. If no wrapper could change the score, there
    is no need for a meter, and the result is None.
    """
    chain = list(_wrappers_of(env))
    marked = [n for n, each in enumerate(chain) if isinstance(each, _SCOREKEEPERS)]
    if marked:
        chain = chain[: marked[-1] + 1]
    changing = [each for each in chain if not isinstance(each, _SCOREKEEPERS)]
    if all(type(each).step in _STEPS_THAT_KEEP_THE_SCORE for each in changing):
        return None
    meter_class = VectorScoreMeter if isinstance(env, vector.VectorEnv) else ScoreMeter
    chain[-1].env = meter_class(chain[-1].env)
    return chain[-1].env


def running_statistics(env: Env | VectorEnv) -> frozenset[str]:
    """Returns those of `STATISTICS` that a wrapper keeps and is still updating."""
    found = {
        name
        for wrapper in _wrappers_of(env)
        for name in STATISTICS
        if name in vars(wrapper) and getattr(wrapper, "update_running_mean", True)
    }
    inner: Any = env.unwrapped
    if isinstance(inner, vector.SyncVectorEnv):
        found |= running_statistics(inner.envs[0])
    elif isinstance(inner, vector.AsyncVectorEnv):
        # Its environments are in other processes, and can only be asked for their attributes.
        can_freeze = inner.call("has_wrapper_attr", "update_running_mean")[0]
        if not can_freeze or inner.get_attr("update_running_mean")[0]:
            found |= {name for name in STATISTICS if inner.call("has_wrapper_attr", name)[0]}
    return frozenset(found)


def _wrappers_of(env: Any) -> Iterator[Any]:
    """Yields the wrappers of an environment or a vector, outermost first."""
    while isinstance(env, gymnasium.Wrapper | vector.VectorWrapper):
        yield env
        env = env.env
