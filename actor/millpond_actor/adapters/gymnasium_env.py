"""A single Gymnasium environment as a lane."""

import copy
from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from typing import Any

import gymnasium
import numpy as np

from millpond_actor.adapters.internals.wrapper_states import restore_wrappers, save_wrappers
from millpond_actor.adapters.meters import EnvMeter, insert_meter
from millpond_actor.adapters.observations import ObservationWriter
from millpond_actor.adapters.wrappers import traits_of
from millpond_actor.vectors.info import RAW_REWARD
from millpond_actor.vectors.lanes import ABILITIES, LaneDescription
from millpond_actor.vectors.shared_arrays import SharedArrays
from millpond_core.data.tree import nest
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.spaces.entries import to_env
from millpond_core.policies.spaces.supported import Spaces


class GymnasiumLane:
    """A `Lane` that checks what its environment returns.

    Args:
        env: The environment.
        info_keys: The keys of a step's info whose values are passed on.
        drop_obs: The entries of the observation to leave out.
    """

    def __init__(self, env: Any, info_keys: frozenset[str], drop_obs: Sequence[str] = ()) -> None:
        if not isinstance(env, gymnasium.Env):
            cure = ". Register a vector with vector=True" if hasattr(env, "num_envs") else ""
            raise ConfigError(
                f"an environment must be a gymnasium.Env or a ParallelEnv, unlike {env!r}{cure}"
            )
        self._env = env
        self._info_keys = info_keys
        self._meter: EnvMeter | None = insert_meter(self._env, EnvMeter)
        self._action_space = self._env.action_space
        self._observations = ObservationWriter(env.observation_space, drop_obs)

    def describe(self) -> LaneDescription:
        env = self._env
        abilities = {name for name in ABILITIES if callable(self._attribute(name))}
        if type(env.unwrapped).render is gymnasium.Env.render:
            abilities.remove("render")  # The inherited method only raises.
        spaces = Spaces(self._observations.space, self._action_space).to_json()
        version, config_hash = stated_version_and_hash(self._attribute)
        return LaneDescription(
            spaces=spaces,
            version=version,
            config_hash=config_hash,
            abilities=frozenset(abilities),
            traits=traits_of(env, wraps_rewards=self._meter is not None),
        )

    def attach(self, arrays: SharedArrays, row: int) -> None:
        self._row = row
        self._actions = arrays.actions
        self._outcomes: Any = arrays.outcomes
        self._observations.arrays = arrays.obs

    def reset(self, seed: int, options: dict[str, Any], new_game: bool) -> bool:
        keywords: Any = {"seed": seed, "options": copy.deepcopy(options) if options else None}
        if self._meter:
            result, continues = self._meter.reset_through(self._env, new_game, **keywords)
        else:
            result, continues = self._env.reset(**keywords), False
        if not (isinstance(result, tuple) and len(result) == 2):
            raise MillpondError("reset() must return (obs, info)")
        self._observations.write(result[0], self._row)
        return continues

    def generator_seed(self) -> int | None:
        return int(self._env.unwrapped.np_random_seed)

    def step(self) -> dict[str, Any]:
        action = nest({path: column[self._row] for path, column in self._actions.items()})
        result = self._env.step(to_env(self._action_space, action))
        if not (isinstance(result, tuple) and len(result) == 5):
            raise MillpondError("step() must return (obs, reward, terminated, truncated, info)")
        obs, reward, terminated, truncated, info = result
        self._observations.write(obs, self._row)
        reward = reward.item() if isinstance(reward, np.ndarray) else float(reward)
        # One write sets all of `OUTCOME`. The raw reward, ticks and censoring go in the info.
        self._outcomes[self._row] = reward, 0, 1, bool(terminated), bool(truncated), 0
        if self._meter:
            info = {RAW_REWARD: self._meter.take_score(), **info}
        return kept_info(info, self._info_keys)

    def clone_state(self) -> tuple[Any, Any]:
        clone = self._attribute("clone_state")
        # The Arcade Learning Environment leaves out its generator unless it is asked for it.
        keywords = {"include_rng": True} if "include_rng" in signature(clone).parameters else {}
        return copy.deepcopy(clone(**keywords)), save_wrappers(self._env)

    def restore_state(self, state: Any, of_wrappers: Any) -> None:
        restore_wrappers(self._env, of_wrappers)
        self._attribute("restore_state")(copy.deepcopy(state))

    def state_hash(self) -> Any:
        return self._attribute("state_hash")()

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _attribute(self, name: str) -> Any:
        """Returns an attribute of the environment or of any wrapper round it, or None."""
        return self._env.get_wrapper_attr(name) if self._env.has_wrapper_attr(name) else None


def kept_info(info: Mapping[str, Any], keys: frozenset[str]) -> dict[str, Any]:
    """Copies the entries with these keys. The others keep their keys, for errors to suggest."""
    return {key: copy.deepcopy(value) if key in keys else None for key, value in info.items()}


def stated_version_and_hash(attribute: Callable[[str], Any]) -> tuple[str, int]:
    """Returns the version and the config hash that an environment states, or else "" and 0.

    `attribute` returns the environment's attribute of a given name, or None.
    """
    version = attribute("version")
    config_hash = attribute("config_hash") or 0
    if not (isinstance(config_hash, int | np.integer) and 0 <= config_hash < 2**64):
        raise ConfigError(f"an environment's config_hash must be a uint64, not {config_hash!r}")
    if not isinstance(version, str | int | float):
        version = ""
    return str(version), int(config_hash)
