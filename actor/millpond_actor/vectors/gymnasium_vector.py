"""Gymnasium vectors, in each of the three auto-reset modes."""

import copy
from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TransformObservation

from millpond_actor.vectors.base import Flags, Identity, Moved, Vector, copied
from millpond_actor.vectors.info import InfoPicker
from millpond_actor.vectors.seeds import Seeds
from millpond_core.errors import ConfigError
from millpond_core.spaces import Spaces
from millpond_core.tree import Tree, flatten


class GymnasiumVector(Vector):
    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        identity: Identity,
        picker: InfoPicker,
        options: dict[str, Any] | None = None,
    ) -> None:
        spaces = Spaces(envs.single_observation_space, envs.single_action_space)
        super().__init__(envs.num_envs, spaces, identity)
        self._envs, self._picker, self._options = envs, picker, options or None
        self._ended = np.zeros(self.lanes, bool)
        # Vectors of one environment class may share their metadata, so the attribute comes first.
        inner = envs.unwrapped
        mode = getattr(inner, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._has_lanes = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        self.reseeds = self._has_lanes and self._mode is AutoresetMode.DISABLED
        if options and self._mode is not AutoresetMode.DISABLED:
            raise ConfigError(
                f'"{identity.id}" resets its own lanes, so env.options would reach only their '
                "first episodes: disable its auto-reset, or register the single environment"
            )
        if self._mode is AutoresetMode.SAME_STEP and isinstance(inner, SyncVectorEnv):
            # It resets before it copies, so an environment that reuses its array would lose the
            # final observation.
            inner.envs = [TransformObservation(env, copy.deepcopy, None) for env in inner.envs]

    def _reset(self, seeds: Seeds) -> Tree:
        self._ended[:] = False
        seed: Any = seeds.tolist()
        if not self._has_lanes and (np.diff(seeds.astype(int)) == 1).all():
            seed = seed[0]  # all that a vector with one generator takes
        elif not self._has_lanes:
            seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        return self._envs.reset(seed=seed, options=copy.deepcopy(self._options))[0]

    def _step(self, actions: Tree) -> Moved:
        obs, reward, terminated, truncated, info = self._envs.step(actions)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        ended = terminated | truncated
        if self._mode is AutoresetMode.NEXT_STEP:
            skip, self._ended = self._ended, ended & ~self._ended
            picked = self._picker.pick((info, ~skip))
            return Moved(obs, reward, terminated & ~skip, truncated & ~skip, picked, skip)
        # Where a same-step vector has reset a lane, `info` is that of the reset.
        was_reset = ended & (self._mode is AutoresetMode.SAME_STEP and "final_info" in info)
        picked = self._picker.pick((info, ~was_reset), (info.get("final_info", {}), was_reset))
        if self._mode is AutoresetMode.SAME_STEP and ended.any():
            self._firsts, obs = obs, copied(obs)
            _insert_finals(obs, info["final_obs"], np.flatnonzero(ended))
        return Moved(obs, reward, terminated, truncated, picked)

    def _restart(self, ended: Flags, seeds: Seeds, next_obs: Tree) -> Tree:
        if self._mode is not AutoresetMode.DISABLED:
            return next_obs if self._mode is AutoresetMode.NEXT_STEP else self._firsts
        seed: Any = seeds.tolist() if self.reseeds else None
        options = copy.deepcopy(self._options or {}) | {"reset_mask": ended}
        return self._envs.reset(seed=seed, options=options)[0]

    def _render(self, lane: int) -> Any:
        try:
            frames = self._envs.render()
        except NotImplementedError:
            return None
        return None if frames is None else frames[lane]

    def _close(self) -> None:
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
