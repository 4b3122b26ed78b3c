"""Finds an environment by its name, and opens a vector of it with the adapter that fits.

A name that a user has registered comes before those that Gymnasium or EnvPool knows.
"""

import hashlib
import inspect
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import VectorEnv

from millpond_actor.adapters import cartpole, library
from millpond_actor.adapters.envpool_vector import EnvPoolVector, import_envpool
from millpond_actor.adapters.gymnasium_env import GymnasiumLane, stated_version_and_hash
from millpond_actor.adapters.gymnasium_vector import GymnasiumVector
from millpond_actor.adapters.internals.vector_lanes import wrapping_async_lanes
from millpond_actor.adapters.named_wrappers import Wrapper, find_wrappers, wrapped
from millpond_actor.adapters.pettingzoo_game import ParallelGame, TurnsGame, is_game
from millpond_actor.settings import ActorSettings, EnvSettings
from millpond_actor.vectors.base import Identity, Vector, as_stated
from millpond_actor.vectors.info import InfoPicker
from millpond_actor.vectors.lane_pool import LanePool
from millpond_actor.vectors.lane_vector import LaneVector
from millpond_actor.vectors.lanes import Lane
from millpond_actor.vectors.multi_agent import MultiAgentVector
from millpond_core.errors import ConfigError, suggest
from millpond_core.system.plugins import PLUGIN_HINT, check_may_replace
from millpond_core.system.values import encode


class _Source(NamedTuple):
    """The ways in which an environment can be made. It has at least one.

    Attributes:
        single: Makes one Gymnasium environment, or one PettingZoo game.
        vector: Makes a Gymnasium vector or a tensor vector, of a given number of lanes.
        library: The path of a shared library.
        timed: Whether its Gymnasium vector may report ticks.
        is_named_after_itself: Whether it was given to `train`, and not registered by the user.
    """

    single: Callable[..., Any] | None = None
    vector: Callable[..., Any] | None = None
    library: Path | None = None
    timed: bool = True
    is_named_after_itself: bool = False


_REGISTERED = {
    "CartPoleNoVelocity": _Source(
        single=cartpole.single_without_velocity,
        vector=cartpole.vector_without_velocity,
        timed=False,
    )
}


def register(name: str, factory: Callable[..., Any], vector: bool) -> None:
    """Names a function that makes one environment, or a vector of them if `vector`."""
    _register(name, _Source(vector=factory) if vector else _Source(single=factory))


def name_for(factory: Callable[..., Any]) -> str:
    """Returns the name of a class or function that makes one environment, and registers it.

    If the user has not registered it, the name is its `__name__`, or else "lambda" or "partial".
    It replaces an earlier factory that this function gave that name, but none of the user's.
    """
    for name, source in _REGISTERED.items():
        if factory in (source.single, source.vector):
            return name
    name = getattr(factory, "__name__", type(factory).__name__).strip("<>")
    if name in _REGISTERED and _REGISTERED[name].is_named_after_itself:
        del _REGISTERED[name]
    _register(name, _Source(single=factory, is_named_after_itself=True))
    return name


def registered(name: str) -> Any:
    """Returns what another process must `adopt` to know an environment in Python, or None."""
    source = _REGISTERED.get(name)
    if source is None:
        return gymnasium.registry.get(name)
    return None if source.library else source


def adopt(name: str, source: Any) -> None:
    """Takes over what `registered` gave in another process."""
    if isinstance(source, _Source):
        _REGISTERED[name] = source
    else:
        gymnasium.registry[name] = source


def register_library(path: str | Path) -> str:
    """Registers a shared library, and returns the name that it gives its environment."""
    absolute = Path(path).resolve()
    name = library.name_of(absolute)
    _register(name, _Source(library=absolute))
    return name


def check_exists(env: EnvSettings) -> None:
    """Raises a `ConfigError` if the environment or a wrapper is unknown. It makes neither."""
    find_wrappers(env.wrappers)
    if env.id in _REGISTERED:
        return
    in_envpool = env.backend == "envpool"
    backend_names = import_envpool().list_all_envs() if in_envpool else gymnasium.registry
    known = [*_REGISTERED, *backend_names]
    if env.id not in known:
        where = " in EnvPool" if in_envpool else ""
        # Of names that match equally well the last wins, which is the newest version.
        raise ConfigError(
            f'unknown environment "{env.id}"{where}{suggest(env.id, known)} '
            + PLUGIN_HINT.replace("--plugin", "--plugin or --library")
        )


def open_vector(
    env: EnvSettings,
    actor: ActorSettings | None = None,
    to_render: bool = False,
    *,
    to_record: bool = False,
    seed: int | None = None,
) -> Vector:
    """Opens `env.lanes` lanes of an environment.

    Args:
        env: The environment's settings.
        actor: Names the runner and the number of workers. By default the fastest runner is used.
        to_render: Whether to ask the environment for frames, which may make it slower.
        to_record: Whether each entry of `info` must keep one dtype, as it does in a table.
        seed: Seeds the global random generators of any worker processes.

    Raises:
        ConfigError: The environment is unknown, or cannot work with these settings.
        EnvError: A single environment failed as it was made.
    """
    check_exists(env)
    vector = _open(env, actor or ActorSettings(), to_render, to_record, seed)
    vector.whole_games = env.whole_games
    return vector


def _open(
    env: EnvSettings, actor: ActorSettings, to_render: bool, to_record: bool, seed: int | None
) -> Vector:
    identity = Identity(
        id=env.id,
        config_hash=_hash_of(env),
        runner=actor.runner,
        workers=min(actor.workers, env.lanes),
    )
    if env.backend == "envpool" and env.id not in _REGISTERED:
        return _open_envpool(env, identity, to_render)
    source = _source_of(env)
    ints_as_floats = to_record and env.ints_as_floats and not source.library
    asks_for_runner = actor.runner != "auto" or actor.workers != 1
    # An environment's own vector is the fastest way, so it is used unless single ones are needed.
    needs_singles = asks_for_runner or env.options or env.wrappers or to_render
    has_singles = source.single or source.library
    if source.vector and not (needs_singles and has_singles):
        if asks_for_runner:
            raise ConfigError(f'"{env.id}" makes its own vector, so it takes no runner or workers')
        picker = InfoPicker(env.record_info, source.timed, ints_as_floats, env.log_info)
        return _open_native(env, source, identity._replace(runner="native"), picker, to_render)
    identity = identity._replace(runner=_choose_runner(actor, source, identity.workers))
    picker = InfoPicker(env.record_info, ints_as_floats=ints_as_floats, logged=env.log_info)
    pool = LanePool(_lane_maker(env, source, picker, to_render), env.lanes, identity, seed)
    kind = MultiAgentVector if pool.description.agents else LaneVector
    return kind(pool, picker, env.options)


def steps_as_a_whole(env: EnvSettings) -> bool:
    """Tells whether an environment comes only as a vector, which may need all of its lanes."""
    check_exists(env)
    if env.backend == "envpool" and env.id not in _REGISTERED:
        return False
    source = _source_of(env)
    return not (source.single or source.library)


def _register(name: str, source: _Source) -> None:
    if ":" in name:
        raise ConfigError(f'the name of an environment may not hold a colon, as "{name}" does')
    if name in _REGISTERED:
        earlier, maker = (s.single or s.vector or s.library for s in (_REGISTERED[name], source))
        check_may_replace("environment", name, earlier, maker)
    _REGISTERED[name] = source


def _hash_of(env: EnvSettings) -> int:
    """Returns the config hash of an environment that states none."""
    # Runs and their steps store this hash, so the same environment must keep it.
    described = [env.id, env.backend, env.kwargs, env.options, *env.wrappers]
    text = json.dumps(encode(described, "env"), sort_keys=True)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def _source_of(env: EnvSettings) -> _Source:
    if env.id in _REGISTERED:
        return _REGISTERED[env.id]
    spec = gymnasium.spec(env.id)

    def single(render_mode: str | None = None, **kwargs: Any) -> Any:
        if render_mode:
            kwargs["render_mode"] = render_mode
        return gymnasium.make(spec, **kwargs)

    def vector(lanes: int, **kwargs: Any) -> Any:
        return gymnasium.make_vec(spec, lanes, "vector_entry_point", **kwargs)

    if env.backend == "gymnasium-vector" and not spec.vector_entry_point:
        raise ConfigError(f'"{env.id}" has no vector of its own: set env.backend = "gymnasium"')
    if env.backend == "gymnasium-vector" or not spec.entry_point:
        return _Source(vector=vector)
    if env.id == cartpole.ID:
        return _Source(single=single, vector=cartpole.vector, timed=False)
    # An id's own vector may be another environment than its single one, as Atari's is.
    prefers_vector = env.prefer_vector and spec.vector_entry_point
    return _Source(single=single, vector=vector if prefers_vector else None)


def _choose_runner(actor: ActorSettings, source: _Source, workers: int) -> str:
    if actor.runner == "sequential" and actor.workers > 1:
        raise ConfigError(f'the runner "sequential" has one worker, not {actor.workers}')
    if actor.runner != "auto":
        return actor.runner
    if workers == 1:
        return "sequential"
    # An environment in Python holds the GIL, so threads would not step it in parallel.
    return "threads" if source.library else "processes"


def _keywords(factory: Callable[..., Any], env: EnvSettings, to_render: bool) -> dict[str, Any]:
    if to_render and "render_mode" in inspect.signature(factory).parameters:
        return env.kwargs | {"render_mode": "rgb_array"}
    return env.kwargs


def _lane_maker(
    env: EnvSettings, source: _Source, picker: InfoPicker, to_render: bool
) -> Callable[[], Lane]:
    if source.library:
        _refuse_wrappers(env, "a shared library")
        return partial(library.LibraryLane, source.library, env.kwargs, env.drop_obs)
    assert source.single
    make_env = partial(source.single, **_keywords(source.single, env, to_render))
    _check_is_not_for_vectors(make_env, env.id)
    chain = find_wrappers(env.wrappers)
    return partial(_make_lane, make_env, chain, frozenset(picker.keys), env)


def _check_is_not_for_vectors(make_env: Callable[..., Any], name: str) -> None:
    """Refuses a factory that needs an argument, which is most likely its number of lanes."""
    try:
        parameters = inspect.signature(make_env, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return  # Calling it will show what is wrong, if anything is.
    for each in parameters:
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD:
            raise ConfigError(
                f'"{name}" needs the argument {each.name}: set it in env.kwargs, or if that is the '
                "number of lanes, register the environment with vector=True"
            )


def _make_lane(
    make_env: Callable[[], Any], chain: list[Wrapper], keys: frozenset[str], settings: EnvSettings
) -> Any:
    env = wrapped(make_env(), chain)
    if isinstance(env, gymnasium.Env) or not is_game(env):
        return GymnasiumLane(env, keys, settings.drop_obs)
    kind = TurnsGame if hasattr(env, "agent_iter") else ParallelGame
    return kind(env, keys, settings)


def _refuse_wrappers(env: EnvSettings, kind: str) -> None:
    if env.wrappers:
        raise ConfigError(f"{kind} takes no env.wrappers: its settings are env.kwargs")


def _open_envpool(env: EnvSettings, identity: Identity, to_render: bool) -> Vector:
    if identity.runner not in ("auto", "threads"):
        raise ConfigError(f'EnvPool steps on threads of its own, not by runner "{identity.runner}"')
    if env.options:
        raise ConfigError("EnvPool takes no env.options: its settings are env.kwargs")
    kwargs = env.kwargs | ({"render_mode": "rgb_array"} if to_render else {})
    _refuse_wrappers(env, "EnvPool")
    picker = InfoPicker(env.record_info, timed=False, logged=env.log_info)
    identity = identity._replace(runner="envpool")
    return EnvPoolVector(identity, env.lanes, kwargs, picker, env.drop_obs)


def _open_native(
    env: EnvSettings, source: _Source, identity: Identity, picker: InfoPicker, to_render: bool
) -> Vector:
    def make() -> Any:
        assert source.vector
        try:
            with wrapping_async_lanes(picker.float_keys if env.see_into_vectors else ()):
                made = source.vector(env.lanes, **_keywords(source.vector, env, to_render))
        except gymnasium.error.DependencyNotInstalled as error:
            raise ConfigError(f'cannot make environment "{env.id}": {error}') from None
        return wrapped(made, find_wrappers(env.wrappers))

    envs = make()
    inner = getattr(envs, "unwrapped", envs)
    if (lanes := getattr(envs, "num_envs", getattr(inner, "num_envs", None))) != env.lanes:
        raise ConfigError(
            f'"{env.id}" must make a Gymnasium vector of {env.lanes} lanes, or a tensor vector '
            f"whose num_envs is that, but {envs} has num_envs = {lanes}"
        )
    try:
        version, config_hash = stated_version_and_hash(lambda name: getattr(inner, name, None))
        identity = as_stated(identity, version, config_hash)
        if isinstance(envs, VectorEnv):
            sees_lives = env.see_into_vectors
            return GymnasiumVector(envs, identity, picker, env.options, env.drop_obs, sees_lives)
        return _open_tensor_vector(env, envs, make, identity)
    except BaseException:
        if hasattr(envs, "close"):
            envs.close()
        raise


def _open_tensor_vector(
    env: EnvSettings, envs: Any, remake: Callable[[], Any], identity: Identity
) -> Vector:
    # These import torch, which worker processes do without.
    from millpond_actor.adapters.tensor_simulator import TensorSimulator
    from millpond_actor.adapters.tensor_vector import TensorVector

    if env.options:
        raise ConfigError("a tensor vector takes no env.options: its settings are env.kwargs")
    picker = InfoPicker(env.record_info, timed=False, logged=env.log_info)
    simulator = TensorSimulator(envs, remake, picker.keys, env.drop_obs, env.clip_as_range)
    return TensorVector(simulator, identity, picker)
