"""Environments by name: users' own first, then those that the backend knows."""

import hashlib
import inspect
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import VectorEnv

from millpond_actor.settings import ActorSettings, EnvSettings
from millpond_actor.vectors import cartpole, library
from millpond_actor.vectors.base import Identity, Vector
from millpond_actor.vectors.envpool_vector import EnvPoolVector, import_envpool
from millpond_actor.vectors.gymnasium_vector import GymnasiumVector
from millpond_actor.vectors.info import InfoPicker
from millpond_actor.vectors.lane_vector import LaneVector
from millpond_actor.vectors.lanes import GymnasiumLane, Lane, identity_of
from millpond_core.errors import ConfigError, suggest
from millpond_core.plugins import PLUGIN_HINT


class _Source(NamedTuple):
    """The ways in which an environment can be made."""

    single: Callable[..., Any] | None = None
    vector: Callable[..., Any] | None = None
    library: Path | None = None
    timed: bool = True  # whether its vector may report ticks


_REGISTERED = {
    "CartPoleNoVelocity": _Source(
        cartpole.without_velocity, cartpole.without_velocities, None, False
    )
}


def register(name: str, factory: Callable[..., Any], vector: bool) -> None:
    _register(name, _Source(vector=factory) if vector else _Source(single=factory))


def register_library(path: str | Path) -> str:
    """Returns the name that the library gives its environment."""
    found = Path(path).resolve()
    _register(name := library.name_of(found), _Source(library=found))
    return name


def check_exists(env: EnvSettings) -> None:
    if env.id in _REGISTERED:
        return
    pooled = env.backend == "envpool"
    known = [*_REGISTERED, *(import_envpool().list_all_envs() if pooled else gymnasium.registry)]
    if env.id not in known:
        where = " in EnvPool" if pooled else ""
        # Of names that match equally well the last wins, which is the newest version.
        raise ConfigError(
            f'unknown environment "{env.id}"{where}{suggest(env.id, known)} '
            + PLUGIN_HINT.replace("--plugin", "--plugin or --library")
        )


def open_vector(
    env: EnvSettings, actor: ActorSettings | None = None, to_render: bool = False
) -> Vector:
    """`env.lanes` lanes, by the runner that `actor` names or else by the fastest."""
    check_exists(env)
    actor = actor or ActorSettings()
    identity = Identity(env.id, "", _hash_of(env), actor.runner, min(actor.workers, env.lanes))
    if env.backend == "envpool" and env.id not in _REGISTERED:
        return _envpool(env, identity, to_render)
    source = _REGISTERED.get(env.id) or _from_gymnasium(env.id)
    has_lanes = source.single or source.library
    plain = (actor.runner, actor.workers) == ("auto", 1)
    if source.vector and (not has_lanes or (plain and not env.options and not to_render)):
        if not plain:
            raise ConfigError(f'"{env.id}" makes its own vector, so it takes no runner or workers')
        return _own_vector(env, source, identity._replace(runner="native"), to_render)
    if actor.runner == "auto":
        parallel = "threads" if source.library else "processes"  # Python code holds the GIL
        identity = identity._replace(runner=parallel if identity.workers > 1 else "sequential")
    elif actor.runner == "sequential" and actor.workers > 1:
        raise ConfigError(f'the runner "sequential" has one worker, not {actor.workers}')
    picker = InfoPicker(env.record_info)
    make: Callable[[], Lane]
    if source.library:
        make = partial(library.LibraryLane, source.library, env.kwargs)
    else:
        assert source.single
        single = partial(source.single, **_keywords(source.single, env, to_render))
        make = partial(GymnasiumLane, single, frozenset(picker.keys))
    return LaneVector(make, env.lanes, identity, picker, env.options)


def _register(name: str, source: _Source) -> None:
    if ":" in name:
        raise ConfigError(f'the name of an environment may not hold a colon, as "{name}" does')
    if _REGISTERED.setdefault(name, source) != source:
        raise ConfigError(f'environment "{name}" is registered already')


def _hash_of(env: EnvSettings) -> int:
    text = json.dumps([env.id, env.backend, env.kwargs, env.options], sort_keys=True, default=str)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def _from_gymnasium(id: str) -> _Source:
    spec = gymnasium.spec(id)

    def single(render_mode: str | None = None, **kwargs: Any) -> Any:
        kwargs |= {"render_mode": render_mode} if render_mode else {}
        return gymnasium.make(spec, **kwargs)

    def vector(lanes: int, **kwargs: Any) -> Any:
        return gymnasium.make_vec(spec, lanes, "vector_entry_point", **kwargs)

    if id == "CartPole-v1":
        return _Source(single, cartpole.cartpoles, timed=False)
    return _Source(
        single if spec.entry_point else None, vector if spec.vector_entry_point else None
    )


def _keywords(factory: Callable[..., Any], env: EnvSettings, to_render: bool) -> dict[str, Any]:
    if to_render and "render_mode" in inspect.signature(factory).parameters:
        return env.kwargs | {"render_mode": "rgb_array"}
    return env.kwargs


def _envpool(env: EnvSettings, identity: Identity, to_render: bool) -> Vector:
    if identity.runner not in ("auto", "threads"):
        raise ConfigError(f'EnvPool steps on threads of its own, not by runner "{identity.runner}"')
    if env.options:
        raise ConfigError("EnvPool takes no env.options: its settings are env.kwargs")
    kwargs = env.kwargs | ({"render_mode": "rgb_array"} if to_render else {})
    picker = InfoPicker(env.record_info, timed=False)
    return EnvPoolVector(identity._replace(runner="envpool"), env.lanes, kwargs, picker)


def _own_vector(env: EnvSettings, source: _Source, identity: Identity, to_render: bool) -> Vector:
    assert source.vector
    try:
        envs = source.vector(env.lanes, **_keywords(source.vector, env, to_render))
    except gymnasium.error.DependencyNotInstalled as error:
        raise ConfigError(f'cannot make environment "{env.id}": {error}') from None
    if not isinstance(envs, VectorEnv) or envs.num_envs != env.lanes:
        raise ConfigError(f'"{env.id}" must make a Gymnasium vector of {env.lanes} lanes: {envs}')
    try:
        version, config_hash = identity_of(lambda name: getattr(envs.unwrapped, name, None))
        identity = identity._replace(
            version=version, config_hash=config_hash or identity.config_hash
        )
        picker = InfoPicker(env.record_info, source.timed)
        return GymnasiumVector(envs, identity, picker, env.options)
    except BaseException:
        envs.close()
        raise
