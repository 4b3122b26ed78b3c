"""Keeps what a `SyncVectorEnv` or an `AsyncVectorEnv` would lose of its environments' steps.

- In same-step mode it resets an environment before it copies the final observation. So an
  environment that reuses one array for its observations overwrites the final one.
- It gives each entry of `info` the type that the first lane has. So after a lane that says 0,
  another's 0.5 becomes 0.
- It cannot show the rewards, nor the ends of whole games, from under its environments' wrappers.

A user's function hands us the vector ready made, and Gymnasium has no public way to wrap its
environments afterwards. So the `envs` of the first are replaced, and the constructor of the second
is intercepted while that function runs.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from inspect import signature
from typing import Any, Self

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from millpond_actor.adapters.meters import EnvMeter, Transparent, insert_meter
from millpond_actor.vectors.info import LARGEST_EXACT_INT, RAW_REWARD


def wrap_lanes(vector: SyncVectorEnv, float_keys: Collection[str]) -> None:
    """Wraps each environment. Under the `float_keys` of its info, Python's ints become floats."""
    vector.envs = [_Lane(env, vector.autoreset_mode, float_keys) for env in vector.envs]


@contextmanager
def wrapping_async_lanes(float_keys: Collection[str]) -> Iterator[None]:
    """Does what `wrap_lanes` does, to any `AsyncVectorEnv` that is made in the `with` block."""
    initialize = AsyncVectorEnv.__init__

    def with_lanes(vector: Any, env_fns: Any, *arguments: Any, **keywords: Any) -> None:
        given = signature(initialize).bind(vector, env_fns, *arguments, **keywords).arguments
        mode = AutoresetMode(given.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        makers = [partial(_make_lane, make, mode, float_keys) for make in env_fns]
        initialize(vector, makers, *arguments, **keywords)

    AsyncVectorEnv.__init__ = with_lanes  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        AsyncVectorEnv.__init__ = initialize  # type: ignore[method-assign]


def _make_lane(
    make: Callable[[], Any], mode: AutoresetMode, float_keys: Collection[str]
) -> "_Lane":
    return _Lane(make(), mode, float_keys)


class MeteredLanes:
    """The wrapped environments of a vector, some of whose wrappers may change rewards and ends."""

    def __init__(self, vector: Any) -> None:
        self._vector = vector

    @classmethod
    def of(cls, vector: Any) -> Self | None:
        """Returns those of an unwrapped vector, or None if it has no such environments."""
        is_known = isinstance(vector, SyncVectorEnv | AsyncVectorEnv)
        is_wrapped = is_known and all(vector.call("has_wrapper_attr", "has_score_meter"))
        return cls(vector) if is_wrapped and any(vector.call("has_score_meter")) else None

    def games_continue(self) -> tuple[bool, ...]:
        """Tells for each lane whether the episode that ended last was only a life."""
        return tuple(self._vector.get_attr("game_continues"))

    def ask_for_new_games(self) -> None:
        """Has each lane's next reset start a game, whatever lives are left."""
        self._vector.set_attr("wants_new_game", True)


class _Lane(Transparent, gymnasium.Wrapper[Any, Any, Any, Any]):
    game_continues = False
    wants_new_game = False

    def __init__(self, env: Any, mode: AutoresetMode, float_keys: Collection[str]) -> None:
        super().__init__(env)
        self._mode = mode
        self._float_keys = float_keys
        self._early_reset: Any = None
        self._meter: EnvMeter | None = insert_meter(env, EnvMeter)

    def has_score_meter(self) -> bool:
        return self._meter is not None

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self._meter:
            info = {RAW_REWARD: self._meter.take_score(), **info}
        self.game_continues = False
        if terminated or truncated:
            obs = copy.deepcopy(obs)
            was_a_wrapper = self._meter is not None and not self._meter.game_has_ended
            if was_a_wrapper and self._mode is AutoresetMode.NEXT_STEP:
                # Only the reset shows whether the game goes on, and the vector's comes a step late.
                info = copy.deepcopy(info)
                self._early_reset = self.reset()
        return obs, reward, terminated, truncated, self._with_floats(info)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        early, self._early_reset = self._early_reset, None
        new_game, self.wants_new_game = self.wants_new_game, False
        if early and not new_game:
            return early
        if self._meter:
            (obs, info), self.game_continues = self._meter.reset_through(
                self.env, new_game, seed=seed, options=options
            )
        else:
            obs, info = self.env.reset(seed=seed, options=options)
        return obs, self._with_floats(info)

    def _with_floats(self, info: dict[str, Any]) -> dict[str, Any]:
        return info | {key: _as_floats(info[key]) for key in self._float_keys if key in info}


def _as_floats(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_floats(each) for key, each in value.items()}
    return float(value) if type(value) is int and abs(value) <= LARGEST_EXACT_INT else value
