"""Meters, which stand under a simulator's wrappers and keep the game's own score.

Wrappers may clip or shape the rewards that are trained on, and end an episode at each lost life.
The returns that Millpond reports are still the game's own, over whole games.
"""

from collections import defaultdict
from typing import Any

import gymnasium
import numpy as np
from gymnasium import vector, wrappers

from millpond_actor.adapters.final_obs import FinalObsCheck
from millpond_actor.adapters.timed import TimedActions
from millpond_actor.adapters.wrappers import inner_name, layers

# A wrapper with one of these as its `step` changes no reward, or gives `raw_reward` in its info.
_STEPS_THAT_KEEP_THE_SCORE = {
    each.step
    for each in (
        *(gymnasium.Wrapper, gymnasium.ObservationWrapper, gymnasium.ActionWrapper),
        *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, TimedActions),
        *(vector.VectorWrapper, vector.VectorActionWrapper),
    )
}
# PettingZoo puts these round its own games. They go by name, because it is never imported.
_PARTS_OF_A_GAME = {
    *("aec_to_parallel_wrapper", "parallel_to_aec_wrapper", "OrderEnforcingWrapper"),
    *("AssertOutOfBoundsWrapper", "ClipOutOfBoundsWrapper", "TerminateIllegalWrapper"),
}
_SCOREKEEPERS = (wrappers.RecordEpisodeStatistics, wrappers.vector.RecordEpisodeStatistics)


def insert_meter(env: Any, kind: type) -> Any:
    """Puts a meter of that class under the wrappers of a simulator, and returns it.

    A `RecordEpisodeStatistics` shows which rewards its author takes for the score, so the meter
    goes under the innermost of those if there is one. If no wrapper could change the score, there
    is no need for a meter, and the result is None.
    """
    chain = layers(env)[:-1]
    marked = [n for n, each in enumerate(chain) if isinstance(each, _SCOREKEEPERS)]
    changing = [each for each in chain[: max(marked, default=None)] if not _keeps_the_score(each)]
    if not changing:
        return None
    holder = chain[marked[-1]] if marked else changing[-1]
    name = inner_name(holder)
    assert name
    vars(holder)[name] = meter = kind(getattr(holder, name))
    return meter


def _keeps_the_score(wrapper: Any) -> bool:
    step = getattr(type(wrapper), "step", None)
    if step is vector.VectorObservationWrapper.step:
        # With no such tag it may be round a same-step vector, whose meter has a check to make.
        return "autoreset_mode" in wrapper.metadata
    is_known = step in _STEPS_THAT_KEEP_THE_SCORE or type(wrapper).__name__ in _PARTS_OF_A_GAME
    return is_known or isinstance(wrapper, _SCOREKEEPERS)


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


class EnvMeter(Transparent, gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds up the rewards of the environment inside it, and notices when that is reset.

    Attributes:
        game_has_ended: Whether the environment's last step ended its game.
    """

    game_has_ended = False
    _score = 0.0
    _was_reset = False
    _is_giving_up = False
    _last_seen: tuple[Any, dict[str, Any]] | None = None

    def step(self, action: Any) -> Any:
        if self._is_giving_up and self._last_seen:
            obs, info = self._last_seen
            return obs, 0.0, True, False, dict(info)
        result = self.env.step(action)
        if isinstance(result, tuple) and len(result) == 5:  # The lane reports any other result.
            obs, reward, terminated, truncated, info = result
            self._score += np.asarray(reward).item()
            self._last_seen = obs, dict(info)
            self.game_has_ended = bool(terminated or truncated)
        return result

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._score = 0.0
        self._was_reset = True
        return self.env.reset(seed=seed, options=options)

    def take_score(self) -> float:
        """Returns the rewards since the last call. A wrapper may take several steps for one."""
        score, self._score = self._score, 0.0
        return score

    def reset_through(self, outer: Any, new_game: bool, **keywords: Any) -> tuple[Any, bool]:
        """Resets the outermost wrapper. Returns its result, and whether the game goes on.

        A wrapper that makes an episode of each life resets the game only once that has ended. For
        a `new_game`, such a wrapper is shown a step that ends it.
        """
        if new_game:
            self._was_reset = False
        result = outer.reset(**keywords)
        if new_game and not self._was_reset:
            self._is_giving_up = True
            try:
                outer.step(outer.action_space.sample())
            finally:
                self._is_giving_up = False
            result = outer.reset(**keywords)
        was_reset, self._was_reset = self._was_reset, False
        return result, not was_reset


class LanesMeter(Transparent):
    """Adds up the rewards of each lane of the vector inside it, as arrays or as tensors."""

    _score: Any = None

    def __init__(self, env: Any) -> None:
        self.env = env
        self._final_obs_check = FinalObsCheck()

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.env.step(*arguments, **keywords)
        if isinstance(result, tuple) and len(result) in (4, 5):
            obs, reward, *_, info = result
            reward = reward if hasattr(reward, "detach") else np.asarray(reward, np.float64)
            self._score = reward + (0 if self._score is None else self._score)
            self._final_obs_check.see_inner(obs, info)
        return result

    def check_final_obs(self, obs: Any, info: Any) -> None:
        """Takes the step that the wrappers gave, and refuses them if they skip its final_obs."""
        self._final_obs_check.check_outer(obs, info)

    def take_score(self) -> Any:
        """Returns the rewards since the last call, or None if no step has come this way."""
        score, self._score = self._score, None
        return score


class VectorMeter(LanesMeter, vector.VectorWrapper):
    """The `LanesMeter` of a Gymnasium vector, whose wrappers expect one of their own kind."""

    def __init__(self, env: Any) -> None:
        vector.VectorWrapper.__init__(self, env)
        super().__init__(env)


class GameMeter(Transparent):
    """Adds up the rewards of each agent of the PettingZoo game inside it, parallel or in turns."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self._scores: defaultdict[Any, float] = defaultdict(float)

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        rewards = self.env.rewards if hasattr(self.env, "agent_iter") else result[1]
        for agent, reward in rewards.items():
            self._scores[agent] += float(reward)
        return result

    def take_scores(self) -> defaultdict[Any, float]:
        """Returns each agent's rewards since the last call."""
        scores, self._scores = self._scores, defaultdict(float)
        return scores
