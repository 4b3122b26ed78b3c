"""Environments by name: users' own first, then those that the backend knows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from millpond_actor.settings import EnvSettings
from millpond_actor.vectors.base import Vector
from millpond_actor.vectors.cartpole import MaskedResets
from millpond_actor.vectors.envpool_vector import EnvPoolVector, import_envpool
from millpond_actor.vectors.gymnasium_vector import GymnasiumVector
from millpond_actor.vectors.info import InfoPicker
from millpond_core.errors import ConfigError, suggest
from millpond_core.plugins import PLUGIN_HINT

_REGISTERED: dict[str, tuple[Callable[..., Any], bool]] = {}


def register(name: str, factory: Callable[..., Any], vector: bool) -> None:
    if ":" in name:
        raise ConfigError(f'the name of an environment may not hold a colon, as "{name}" does')
    if _REGISTERED.setdefault(name, (factory, vector)) != (factory, vector):
        raise ConfigError(f'environment "{name}" is registered already')


def check_exists(env: EnvSettings) -> None:
    if env.id in _REGISTERED:
        return
    pooled = env.backend == "envpool"
    known = [*_REGISTERED, *(import_envpool().list_all_envs() if pooled else gymnasium.registry)]
    if env.id not in known:
        where = " in EnvPool" if pooled else ""
        # Of names that match equally well the last wins, which is the newest version.
        raise ConfigError(
            f'unknown environment "{env.id}"{where}{suggest(env.id, known)} {PLUGIN_HINT}'
        )


def make_vector(env: EnvSettings, lanes: int, seed: int, workers: int = 1) -> Vector:
    """Lane i is seeded with `seed + i`, unless a native vector has one generator for all."""
    check_exists(env)
    picker = InfoPicker(env.record_info)
    if env.backend == "envpool" and env.id not in _REGISTERED:
        return EnvPoolVector(env.id, lanes, seed, workers, env.kwargs, picker)
    if workers > 1:
        raise ConfigError(
            "--workers sets EnvPool's threads; to give a Gymnasium environment more cores, "
            "start more actors"
        )
    try:
        return GymnasiumVector(_gymnasium_vector(env, lanes), seed, picker)
    except gymnasium.error.DependencyNotInstalled as error:
        raise ConfigError(f'cannot make environment "{env.id}": {error}') from None


def _gymnasium_vector(env: EnvSettings, lanes: int) -> VectorEnv[Any, Any, Any]:
    factory, vector = _REGISTERED.get(env.id, (partial(gymnasium.make, env.id), False))
    if vector:
        envs = factory(lanes, **env.kwargs)
        if not isinstance(envs, VectorEnv) or envs.num_envs != lanes:
            raise ConfigError(f'"{env.id}" must make a Gymnasium vector of {lanes} lanes: {envs}')
        return envs
    if env.id not in _REGISTERED and gymnasium.spec(env.id).vector_entry_point:
        envs = gymnasium.make_vec(env.id, lanes, "vector_entry_point", **env.kwargs)
        return MaskedResets(envs) if type(envs) is CartPoleVectorEnv else envs
    makers = [partial(factory, **env.kwargs)] * lanes
    return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)
