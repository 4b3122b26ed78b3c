"""Gymnasium vectors, in each of the three auto-reset modes."""

import copy
from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TransformObservation

from millpond_actor.vectors.base import Step, copied, legal
from millpond_actor.vectors.info import InfoPicker
from millpond_core.spaces import Spaces
from millpond_core.tree import Tree, flatten


class GymnasiumVector:
    def __init__(self, envs: VectorEnv[Any, Any, Any], seed: int, picker: InfoPicker) -> None:
        self.lanes = envs.num_envs
        self.spaces = Spaces(envs.single_observation_space, envs.single_action_space)
        self._envs, self._seed, self._picker = envs, seed, picker
        self._ended = np.zeros(self.lanes, bool)
        # Vectors of one environment class may share their metadata, so the attribute comes first.
        inner = envs.unwrapped
        mode = getattr(inner, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        if self._mode is AutoresetMode.SAME_STEP and isinstance(inner, SyncVectorEnv):
            # It resets before it copies, so an environment that reuses its array would lose the
            # final observation.
            inner.envs = [TransformObservation(env, copy.deepcopy, None) for env in inner.envs]

    def reset(self) -> Tree:
        self._ended[:] = False
        return self._envs.reset(seed=self._seed)[0]

    def step(self, actions: npt.NDArray[Any]) -> Step:
        obs, reward, terminated, truncated, info = self._envs.step(
            legal(actions, self.spaces.action)
        )
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        ended = terminated | truncated
        if self._mode is AutoresetMode.NEXT_STEP:
            skip, self._ended = self._ended, ended & ~self._ended
            picked = self._picker.pick((info, ~skip))
            return Step(obs, reward, terminated & ~skip, truncated & ~skip, skip, obs, picked)
        # Where a same-step vector has reset a lane, `info` is that of the reset.
        was_reset = ended & (self._mode is AutoresetMode.SAME_STEP and "final_info" in info)
        picked = self._picker.pick((info, ~was_reset), (info.get("final_info", {}), was_reset))
        next_obs = obs
        if ended.any():
            next_obs, reward = copied(obs), np.array(reward)
            if self._mode is AutoresetMode.DISABLED:
                obs = self._envs.reset(options={"reset_mask": ended})[0]
            else:
                _insert_finals(next_obs, info["final_obs"], np.flatnonzero(ended))
        return Step(next_obs, reward, terminated, truncated, None, obs, picked)

    def close(self) -> None:
        self._envs.close()


def _insert_finals(obs: Tree, finals: Any, lanes: npt.NDArray[np.intp]) -> None:
    """`finals` has one observation a lane, or in some native vectors is batched as `obs` is."""
    columns = flatten(obs)
    if isinstance(finals, dict):
        for path, final in flatten(finals).items():
            if path in columns:
                columns[path][lanes] = final[lanes]
        return
    for lane in lanes:
        for path, final in flatten(finals[lane]).items():
            columns[path][lane] = final
