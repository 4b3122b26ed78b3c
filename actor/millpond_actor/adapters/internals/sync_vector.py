"""Keeps what a `SyncVectorEnv` would lose of its environments' steps, by replacing its `envs`.

- In same-step mode it resets an environment before it copies the final observation. So an
  environment that reuses one array for its observations overwrites the final one.
- It gives each entry of `info` the type that the first lane has. So after a lane that says 0,
  another's 0.5 becomes 0.
- It cannot show the rewards from under its environments' wrappers.

A user's function hands us the vector ready made, and Gymnasium has no public way to wrap its
environments afterwards.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv

from millpond_actor.adapters.wrappers import Transparent, insert_meter
from millpond_actor.vectors.info import LARGEST_EXACT_INT, RAW_REWARD


def wrap_lanes(vector: SyncVectorEnv, copies_obs: bool, float_keys: Collection[str]) -> bool:
    """Wraps each environment of the vector. Returns whether their wrappers may change rewards.

    Args:
        vector: The vector.
        copies_obs: Whether each step's observation is copied.
        float_keys: The keys of `info` under which Python's ints become floats.
    """
    lanes = [_Lane(env, copies_obs, float_keys) for env in vector.envs]
    vector.envs = [*lanes]
    return any(lane._meter for lane in lanes)


class _Lane(Transparent, gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any, copies_obs: bool, float_keys: Collection[str]) -> None:
        super().__init__(env)
        self._copies_obs = copies_obs
        self._float_keys = float_keys
        self._meter = insert_meter(env)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self._meter:
            info = {RAW_REWARD: self._meter.take_score(), **info}
        obs = copy.deepcopy(obs) if self._copies_obs else obs
        return obs, reward, terminated, truncated, self._with_floats(info)

    def reset(self, **keywords: Any) -> Any:
        obs, info = self.env.reset(**keywords)
        return obs, self._with_floats(info)

    def _with_floats(self, info: dict[str, Any]) -> dict[str, Any]:
        return info | {key: _as_floats(info[key]) for key in self._float_keys if key in info}


def _as_floats(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_floats(each) for key, each in value.items()}
    return float(value) if type(value) is int and abs(value) <= LARGEST_EXACT_INT else value
