"""The vectors that actors step, for a loop of your own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from millpond_actor.environments import open_vector, register_library
from millpond_actor.settings import ActorSettings, EnvSettings, Runner
from millpond_actor.vectors.base import Vector


def make_vector(
    id: str,
    lanes: int,
    *,
    runner: Runner = "auto",
    workers: int = 1,
    library: str | Path | None = None,
    backend: str = "gymnasium",
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    record_info: Sequence[str] = (),
) -> Vector:
    """The arguments are the keys of a config's [env] and [actor] sections, and --library."""
    if library:
        register_library(library)
    env = {"id": id, "lanes": lanes, "backend": backend, "record_info": record_info}
    return open_vector(
        EnvSettings.parse(env | {"kwargs": kwargs or {}, "options": options or {}}, "env"),
        ActorSettings.parse({"runner": runner, "workers": workers}, "actor"),
    )
