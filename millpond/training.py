"""A whole run on this machine: the three services as processes, over loopback gRPC."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import count, repeat
from pathlib import Path
from typing import Any

from millpond import process, sources
from millpond.config import Config
from millpond.folders import make_folder, run_folder_of
from millpond.progress import ProgressView, newest_line
from millpond.supervisor import Supervisor
from millpond_actor.environments import check_exists, register_library
from millpond_core import run_folder
from millpond_core.access import ClientAccess, ServerAccess
from millpond_core.address import Address
from millpond_core.files import write_atomically
from millpond_core.plugins import load_plugins
from millpond_core.settings import MAIN

_POLL_SECONDS = 0.1
_MOST_LEARNER_THREADS = 8


def train(
    config: sources.Source,
    *,
    env: str | None = None,
    actors: int | None = None,
    steps: int | None = None,
    until_return: float | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    plugins: Sequence[str | Path] = (),
    library: str | Path | None = None,
    listen: str = "127.0.0.1:0",
    token: str | None = None,
    insecure: bool = False,
    tls_cert: str | Path | None = None,
    tls_key: str | Path | None = None,
    tls_ca: str | Path | None = None,
    tls_name: str | None = None,
    metrics: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Does what `millpond train` does, and returns summary.json with the run's folder as `out`.

    `config` is a preset's name, a TOML file, or a mapping of sections. `overrides` maps dotted
    keys to values. A service that is killed is started again. One that fails raises a
    `MillpondError` with the end of its log.
    """
    started = time.monotonic()
    plugins = [plugins] if isinstance(plugins, str | Path) else plugins
    load_plugins(plugins)
    if library:
        register_library(library)
    given = {
        "env": env,
        "actors": actors,
        "steps": steps,
        "until_return": until_return,
        "seed": seed,
    }
    shortcuts = {sources.SHORTCUTS[key]: value for key, value in given.items() if value is not None}
    settings = Config.parse(sources.read(config, {**(overrides or {}), **shortcuts}))
    check_exists(settings.env)
    settings.to_toml()
    guard = ServerAccess(token, insecure, tls_cert, tls_key)
    joining = ClientAccess(token, tls_ca or tls_cert, tls_name) if tls_cert else ClientAccess(token)
    guard.check_listening(Address.parse(listen))
    address = Address.parse(listen).check_free()  # chosen here, so that all can start at once
    scrapes = _metrics_flags(metrics)
    shared = [f"--plugin={plugin}" for plugin in plugins]
    acting = settings.run.actors * settings.actor.workers
    spare_cores = (process.cores() - acting - 1) // len(settings.learners)
    threads = min(max(spare_cores, 1), _MOST_LEARNER_THREADS)
    with ExitStack() as stack:
        folder = stack.enter_context(run_folder_of("run", out, config, settings))
        configured = [str((folder / run_folder.CONFIG).resolve()), f"--out={folder}"]
        view, earlier = None, newest_line(folder / run_folder.METRICS)
        if progress:
            verb = "Resuming" if earlier else "Training"
            print(f"{verb} on {settings.env.id}, with a replay server at {address}")
            print(f"The policy and logs go to {folder}; Ctrl-C stops and saves.", flush=True)
            view = stack.enter_context(
                ProgressView(folder / run_folder.METRICS, settings.run.steps)
            )
        access = vars(guard) | vars(joining)
        services = stack.enter_context(Supervisor(make_folder(folder / "logs"), access))
        serving = [f"--listen={address}", *next(scrapes)]
        if any(getattr(table, "scorer", None) for table in settings.tables.values()):
            serving += shared
        services.start("replay-server", ["replay-server", *configured, *serving])
        shared.append(f"--server={address}")
        learners = [
            services.start(
                "learner" if name == MAIN else f"learner-{name}",
                ["learner", *configured, f"--name={name}", *shared, *next(scrapes)],
                threads,
            )
            for name in settings.learners
        ]
        shared += [f"--library={library}"] if library else []
        for number in range(settings.run.actors):
            services.start(f"actor-{number}", ["actor", *shared, *next(scrapes)])
        while not all(learner.code == 0 for learner in learners):
            services.check(_POLL_SECONDS)
            if view:
                view.refresh()

    summary = json.loads((folder / run_folder.SUMMARY).read_bytes())
    summary["wall_seconds"] = time.monotonic() - started + (earlier or {}).get("wall_seconds", 0)
    write_atomically(folder / run_folder.SUMMARY, json.dumps(summary, indent=2).encode() + b"\n")
    return {**summary, "out": str(folder)}


def _metrics_flags(metrics: str | None) -> Iterator[list[str]]:
    """Each service takes the next port."""
    if metrics is None:
        return repeat([])
    host, port = Address.parse(metrics, default_port=None)
    return ([f"--metrics={Address(host, each)}"] for each in count(port, 1 if port else 0))
