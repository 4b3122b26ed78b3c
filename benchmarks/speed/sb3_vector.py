"""The vector that Millpond's CartPole actor steps, as a Stable-Baselines3 `VecEnv`."""

from collections import deque
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from millpond_actor.adapters.internals.cartpole_vector import MaskedResets


class NativeVecEnv(VecEnv):
    def __init__(self, envs: Any) -> None:
        self._envs = MaskedResets(envs)
        self._actions: Any = None
        self._returns, self.recent = np.zeros(envs.num_envs), deque[float](maxlen=100)
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        return self._envs.reset(seed=self._seeds[0])[0]

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        obs, reward, terminated, truncated, _ = self._envs.step(self._actions)
        ended = terminated | truncated
        infos: list[dict[str, Any]] = [{}] * self.num_envs
        for lane in np.flatnonzero(ended):
            timed_out = not terminated[lane]
            infos[lane] = {"terminal_observation": obs[lane], "TimeLimit.truncated": timed_out}
        self._returns += reward
        if ended.any():
            self.recent.extend(self._returns[ended])
            self._returns[ended] = 0
            obs = self._envs.reset(options={"reset_mask": ended})[0]
        return obs, reward, ended, infos

    def close(self) -> None:
        self._envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self._envs, attr_name)] * self.num_envs

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self._envs, attr_name, value)

    def env_method(self, method_name: str, *args: Any, **kwargs: Any) -> list[Any]:
        raise NotImplementedError("a native vector has no single environments")

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs
