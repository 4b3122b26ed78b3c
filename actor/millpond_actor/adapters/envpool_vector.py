"""A pool of EnvPool's C++ environments as a vector."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from millpond_actor.vectors.base import Flags, Identity, Transition, Vector, copied
from millpond_actor.vectors.info import RAW_REWARD, InfoPicker
from millpond_actor.vectors.seeds import Seeds
from millpond_core.data.tree import Tree, flatten
from millpond_core.errors import ConfigError
from millpond_core.policies.spaces.entries import from_env, to_env, without
from millpond_core.policies.spaces.supported import Spaces


def import_envpool() -> Any:
    """Returns the module, or raises a `ConfigError` that says how to install it."""
    try:
        import envpool
    except ModuleNotFoundError as error:
        if error.name != "envpool":
            raise
        raise ConfigError(
            'env.backend = "envpool" needs the envpool extra: pip install "envpool>=1.2.5"'
        ) from None
    return envpool


class EnvPoolVector(Vector):
    """Makes a new pool on each reset, since a pool takes its 31-bit seeds only as it is made."""

    def __init__(
        self,
        identity: Identity,
        lanes: int,
        kwargs: dict[str, Any],
        picker: InfoPicker,
        drop_obs: Sequence[str] = (),
    ) -> None:
        envpool = import_envpool()
        spec = envpool.make_spec(identity.id, **kwargs)
        if (players := spec.config.max_num_players) > 1:
            raise ConfigError(
                f'EnvPool\'s "{identity.id}" has {players} players, and Millpond steps only its '
                "tasks for one: register a PettingZoo ParallelEnv for a game of several agents"
            )
        observation = without(spec.gymnasium_observation_space, drop_obs)
        spaces = Spaces(observation, spec.gymnasium_action_space)
        super().__init__(lanes, spaces, identity._replace(version=envpool.__version__), picker.log)
        self._kwargs = {"num_threads": identity.workers, **kwargs}
        self._picker = picker
        self._pool: Any = None
        self._last_actions: Any = None
        # Atari's `info` has the score and the game's end from before any clipping or lost life.
        self._is_atari = hasattr(spec.config, "reward_clip")
        if self._is_atari and spec.config.episodic_life:
            self._game_continues = np.zeros(lanes, bool)

    def _reset(self, seeds: Seeds) -> Tree:
        self._close()
        self._pool = import_envpool().make_gymnasium(
            self.identity.id, num_envs=self.lanes, seed=(seeds % 2**31).tolist(), **self._kwargs
        )
        return self._converted(self._pool.reset()[0])

    def _step(self, actions: Tree) -> Transition:
        self._last_actions = to_env(self.spaces.action, actions, batched=True)
        next_obs, reward, terminated, truncated, info = self._pool.step(self._last_actions)
        picked = self._picker.pick((info, np.ones(self.lanes, bool)))
        if self._is_atari:
            picked[RAW_REWARD,] = info["reward"].astype(np.float64)
        if self._game_continues is not None:
            self._game_continues = terminated & ~truncated & (info["terminated"] == 0)
        return Transition(self._converted(next_obs), reward, terminated, truncated, picked)

    def _restart(self, ended: Flags, seeds: Seeds, next_obs: Tree) -> Tree:
        # Resetting at once spares the step that EnvPool would otherwise spend on it.
        obs = copied(next_obs)
        lanes = np.flatnonzero(ended).astype(np.int32)
        if self._game_continues is None:
            first_obs, info = self._pool.reset(lanes)
        else:
            # `reset` would start a new game. A step resets too, but lets one with lives left go on.
            first_obs, *_, info = self._pool.step(self._last_actions[lanes], lanes)
        columns = flatten(obs)
        for path, first in flatten(self._converted(first_obs)).items():
            columns[path][info["env_id"]] = first
        return obs

    def _converted(self, obs: Any) -> Tree:
        return from_env(self.spaces.observation, obs, batched=True)

    def _render(self, lane: int) -> Any:
        if self._kwargs.get("render_mode") != "rgb_array":
            return None
        try:
            return self._pool.render([lane])[0]
        except RuntimeError as error:
            raise ConfigError(f'EnvPool cannot render "{self.identity.id}": {error}') from None

    def _refuse(self, method: str) -> NoReturn:
        raise ConfigError(f'EnvPool\'s "{self.identity.id}" cannot {method}')

    def _close(self) -> None:
        if self._pool is not None:
            self._pool.close()
