"""The vectors that actors step, for a loop of your own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from millpond_actor.environments import open_vector, register_library
from millpond_actor.settings import ActorSettings, EnvSettings, Runner
from millpond_actor.vectors.base import Vector

_ENV = EnvSettings(id="")
_ACTOR = ActorSettings()


def make_vector(
    id: str,
    lanes: int,
    *,
    runner: Runner = _ACTOR.runner,
    workers: int = _ACTOR.workers,
    library: str | Path | None = None,
    backend: str = _ENV.backend,
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    record_info: Sequence[str] = (),
    drop_obs: Sequence[str] = (),
    wrappers: Sequence[str | Mapping[str, Any]] = (),
) -> Vector:
    """Makes a vector of environments, as an actor would. Close it, or use it in a `with` block.

    Args:
        id: The environment's id, which may be one of your own.
        lanes: How many environments it steps together.
        runner: How they are stepped: "auto", "sequential", "threads" or "processes".
        workers: How many threads or processes step them.
        library: A simulator that was built against millpond.h, to be loaded first.
        backend: Where the id is looked up: "gymnasium", "gymnasium-vector" or "envpool".
        kwargs: Keywords for making each environment.
        options: The `options` of each reset.
        record_info: The entries of `info` that each step returns.
        drop_obs: The entries of a Dict observation to leave out.
        wrappers: Wrappers' names, or mappings of a `name` and keywords. The first is innermost.

    Raises:
        ConfigError: There is no such environment, or an argument does not suit it.
        EnvError: The environment failed while it was made.
    """
    if library:
        register_library(library)
    env = {
        "id": id,
        "lanes": lanes,
        "backend": backend,
        "kwargs": kwargs or {},
        "options": options or {},
        "record_info": record_info,
        "drop_obs": drop_obs,
        "wrappers": wrappers,
    }
    return open_vector(
        EnvSettings.parse(env, "env"),
        ActorSettings.parse({"runner": runner, "workers": workers}, "actor"),
    )
