"""A Gymnasium vector, in any of its three auto-reset modes, as one of ours.

| Mode | When a lane's episode ends |
| --- | --- |
| next-step | The lane spends the next step on its reset. That step is marked `skip`. |
| same-step | The lane resets at once, and its final observation and info are in `info`. |
| disabled | This adapter resets the lane, with `reset_mask`. |

A vector that does not state its mode shows it at the end of its first episode.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from millpond_actor.adapters.final_obs import final_obs_in
from millpond_actor.adapters.internals.vector_lanes import MeteredLanes, wrap_lanes
from millpond_actor.adapters.meters import VectorMeter, insert_meter
from millpond_actor.adapters.wrappers import traits_of
from millpond_actor.vectors.base import Flags, Identity, Transition, Vector, copied
from millpond_actor.vectors.info import RAW_REWARD, InfoPicker, batched
from millpond_actor.vectors.seeds import Seeds, one_seed
from millpond_core.data.arrays import Array
from millpond_core.data.tree import KeyPath, Tree, flatten, map_tree
from millpond_core.errors import ConfigError
from millpond_core.policies.spaces.entries import Space, from_env, to_env, without
from millpond_core.policies.spaces.supported import Spaces


class GymnasiumVector(Vector):
    """Takes ownership of `envs`. `options` are for every reset, and `drop_obs` is left out.

    With `sees_lives`, its steps say which episodes a wrapper of one environment ended for a life.
    """

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        identity: Identity,
        picker: InfoPicker,
        options: dict[str, Any] | None = None,
        drop_obs: Sequence[str] = (),
        sees_lives: bool = True,
    ) -> None:
        action = _ordered_as(envs.single_action_space, getattr(envs, "action_space", None))
        spaces = Spaces(without(envs.single_observation_space, drop_obs), action)
        super().__init__(envs.num_envs, spaces, identity, picker.log)
        self._envs = envs
        self._picker = picker
        self._options = options or None
        self._all_lanes = np.ones(self.lanes, bool)
        self._awaiting_reset = np.zeros(self.lanes, bool)  # Only next-step mode uses this.
        self._obs_after_reset: Tree = None  # Only same-step mode uses this.
        # Vectors of one environment class may share their metadata, so the attribute comes first.
        inner = envs.unwrapped
        mode = getattr(inner, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._states_its_mode = bool(mode)
        self._takes_lane_seeds = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        self.reseeds = self._takes_lane_seeds and self._mode is AutoresetMode.DISABLED
        if options and self._mode is not AutoresetMode.DISABLED:
            raise ConfigError(
                f'"{identity.id}" resets its own lanes, so env.options would reach only their '
                "first episodes: disable its auto-reset, or register the single environment"
            )
        self._meter: VectorMeter | None = insert_meter(envs, VectorMeter)
        if isinstance(inner, SyncVectorEnv):
            wrap_lanes(inner, picker.float_keys)
        self._metered_lanes = MeteredLanes.of(inner)
        self.traits = traits_of(envs, wraps_rewards=bool(self._metered_lanes or self._meter))
        if self._metered_lanes and sees_lives:
            self._game_continues = np.zeros(self.lanes, bool)

    def _reset(self, seeds: Seeds) -> Tree:
        if self._metered_lanes:
            self._metered_lanes.ask_for_new_games()
        self._awaiting_reset[:] = False
        seed: Any = seeds.tolist() if self._takes_lane_seeds else one_seed(seeds)
        return self._converted(self._envs.reset(seed=seed, options=copy.deepcopy(self._options))[0])

    def _step(self, actions: Tree) -> Transition:
        obs, reward, terminated, truncated, info = self._envs.step(
            to_env(self.spaces.action, actions, batched=True)
        )
        if self._meter:
            self._meter.check_final_obs(obs, info)
        obs = self._converted(obs)
        terminated = np.array(terminated, bool)
        truncated = np.array(truncated, bool)
        ended = terminated | truncated
        if not self._states_its_mode:
            self._infer_mode(reward, ended, info)
        if self._mode is AutoresetMode.NEXT_STEP:
            skip = self._awaiting_reset
            real = ~skip
            self._awaiting_reset = ended & real
            picked = self._pick((info, real))
            return Transition(obs, reward, terminated & real, truncated & real, picked, skip)
        same_step = self._mode is AutoresetMode.SAME_STEP
        if same_step and "final_info" in info:
            # In a lane that has been reset, `info` is that of the reset.
            final_info = info["final_info"]
            if not isinstance(final_info, Mapping):  # Before version 1, each lane had its own.
                final_info = batched([each or {} for each in final_info])
            picked = self._pick((info, ~ended), (final_info, ended))
        else:
            picked = self._pick((info, self._all_lanes))
        if same_step and ended.any():
            self._obs_after_reset = obs
            obs = copied(obs)
            self._insert_final_obs(obs, info, np.flatnonzero(ended))
        # Until an episode ends, it was not known that no step is skipped. Fields may not change.
        no_lanes = None if self._states_its_mode else ~self._all_lanes
        return Transition(obs, reward, terminated, truncated, picked, no_lanes)

    def _infer_mode(self, reward: Any, ended: Flags, info: Any) -> None:
        """Takes final observations for same-step mode, and checks that any other is next-step."""
        if ended.any() and final_obs_in(info) is not None:
            self._mode = AutoresetMode.SAME_STEP
        elif (self._awaiting_reset & (ended | (np.asarray(reward) != 0))).any():
            raise ConfigError(
                f'"{self.identity.id}" does not say how it resets, and the step after an '
                "episode's end has a reward or an end, so it is no reset: set "
                'metadata["autoreset_mode"], and in same-step mode give info["final_obs"]'
            )

    def _restart(self, ended: Flags, seeds: Seeds, next_obs: Tree) -> Tree:
        obs = self._first_obs(ended, seeds, next_obs)
        if self._metered_lanes and self._game_continues is not None:
            self._game_continues[:] = self._metered_lanes.games_continue()
        return obs

    def _first_obs(self, ended: Flags, seeds: Seeds, next_obs: Tree) -> Tree:
        if self._mode is AutoresetMode.NEXT_STEP:
            # The policy acts on these final observations, though its actions will be ignored.
            return map_tree(lambda leaf: _zeroed_where_not_finite(ended, leaf), next_obs)
        if self._mode is AutoresetMode.SAME_STEP:
            return self._obs_after_reset
        seed: Any = seeds.tolist() if self.reseeds else None
        options = copy.deepcopy(self._options or {}) | {"reset_mask": ended}
        return self._converted(self._envs.reset(seed=seed, options=options)[0])

    def _render(self, lane: int) -> Any:
        try:
            frames = self._envs.render()
        except NotImplementedError:
            return None
        return None if frames is None else frames[lane]

    def _close(self) -> None:
        self._envs.close()

    def _converted(self, obs: Any) -> Tree:
        return from_env(self.spaces.observation, obs, batched=True)

    def _pick(self, *sources: tuple[Any, Flags]) -> dict[KeyPath, Array]:
        picked = self._picker.pick(*sources)
        if self._meter:
            score = self._meter.take_score()
            picked.setdefault((RAW_REWARD,), np.zeros(self.lanes) if score is None else score)
        return picked

    def _insert_final_obs(self, obs: Tree, info: Any, lanes: npt.NDArray[np.intp]) -> None:
        """Writes the final observations of `lanes` into `obs`.

        They come as one for each lane, or in some native vectors batched as `obs` is.
        """
        finals = final_obs_in(info)
        is_batched = isinstance(finals, dict | tuple)
        if finals is None or not (is_batched or all(finals[lane] is not None for lane in lanes)):
            raise ConfigError(
                f'"{self.identity.id}" resets a lane in the step that ends its episode, but that '
                'step has no info["final_obs"]: put the final observation there, or set '
                'metadata["autoreset_mode"] to what the vector really does'
            )
        columns = flatten(obs)
        if is_batched:
            for path, final in flatten(self._converted(finals)).items():
                columns[path][lanes] = final[lanes]
            return
        for lane in lanes:
            for path, final in flatten(from_env(self.spaces.observation, finals[lane])).items():
                columns[path][lane] = final


def _ordered_as(space: Space, of_vector: Any) -> Space:
    """Gives each Dict the order of the vector's space, in which its environments get actions."""
    if type(space) is Dict and isinstance(of_vector, Dict) and space.keys() == of_vector.keys():
        return Dict([(key, _ordered_as(space[key], part)) for key, part in of_vector.items()])
    if isinstance(space, Tuple) and isinstance(of_vector, Tuple):
        return Tuple(map(_ordered_as, space.spaces, of_vector.spaces))
    return space


def _zeroed_where_not_finite(lanes: Flags, leaf: Array) -> Array:
    """Returns [lanes, ...] numbers, with 0 for those of the given lanes that are not finite."""
    if leaf.dtype.kind != "f" or np.isfinite(leaf[lanes]).all():
        return leaf
    leaf = leaf.copy()
    leaf[lanes] = np.nan_to_num(leaf[lanes], posinf=0, neginf=0)
    return leaf
