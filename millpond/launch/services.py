"""Running one service in this process, for its own command or as a child of `train`.

Imports are made late here. NumPy must come after `process.prepare`, and torch takes seconds, so it
waits until the input is known to be good.
"""

import itertools
import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from millpond.config import sources
from millpond.launch import process, watchdog
from millpond.launch.plugin_record import record_plugins
from millpond.launch.user_code import UserCode
from millpond.launch.waits import describe_waits
from millpond_core.errors import ConfigError, ServerUnavailableError, suggest
from millpond_core.system import activity, run_folder
from millpond_core.system.access import ClientAccess, ServerAccess
from millpond_core.system.address import Address, split_addresses
from millpond_core.system.files import write_atomically
from millpond_core.system.settings import MAIN
from millpond_core.system.shard import Shard

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from millpond.config.config import Config
    from millpond_core.client.direct import DirectLine
    from millpond_core.client.run import RunClient
    from millpond_learner.reporting.evaluations import Evaluator
    from millpond_learner.settings import LocalRank
    from millpond_replay.server import Server

log = logging.getLogger("millpond")

ANY_LOCAL_PORT = "127.0.0.1:0"
RECONNECT_SECONDS = 600.0


@dataclass(frozen=True)
class ConfigSource:
    """A config that is not read yet, because reading it may need the user's plugins."""

    source: str
    overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ServerLink:
    """How a learner or an actor reaches its server, and how long it waits for it."""

    address: str
    access: ClientAccess
    timeout: float = RECONNECT_SECONDS
    direct: "DirectLine | None" = None  # It is set if the server is in this process.


def replay_server(
    config: ConfigSource,
    code: UserCode,
    *,
    listen: str,
    access: ServerAccess,
    metrics: str | None,
    out: Path | None,
    health: str | None = None,
    shard: str | None = None,
    has_local_learners: bool = False,
) -> None:
    """Serves the config's tables until the process is interrupted."""
    process.prepare(threads=1)
    code.load()
    from millpond.config.config import parse_server, parse_tables
    from millpond.launch.resuming import read_for_server

    place = Shard.parse(shard)
    if out:
        own_folder = run_folder.folder_of_shard(out, place)
        sections = read_for_server(config.source, config.overrides, out, own_folder)
    else:
        sections = sources.read(config.source, config.overrides)
    table_settings = parse_tables(sections)
    server_keys = parse_server(sections).model_dump()
    access.check_listening(Address.parse(listen))
    if not out:
        log.warning("with no --out, this server keeps no snapshots")

    from millpond.launch.placement import make_tables
    from millpond_core.wire.invitation import FOLDER_VARIABLE
    from millpond_replay.server import Server

    # Containers that are given one folder for their sockets are on one machine.
    has_local_learners |= Address.parse(listen).is_loopback or bool(os.environ.get(FOLDER_VARIABLE))
    tables = make_tables(sections, table_settings, has_local_learners, is_a_shard=place.total > 1)
    server = Server(
        tables,
        listen,
        **vars(access),
        metrics=metrics,
        health=health,
        out=out,
        shard=shard,
        **server_keys,
    )
    try:
        held = ", ".join(f"{table.name} on {table.device}" for table in tables)
        log.info("listening on %s with %s", server.address, held)
        for tenths in itertools.count():
            if activity.listeners and tenths % 5 == 0:
                activity.announce(describe_waits(server.status()))
            time.sleep(0.1)  # A signal that lands on another thread does not cut a wait short.
    except KeyboardInterrupt:
        server.close()
    if out:
        save_status(server, own_folder)


def save_status(server: "Server", folder: Path) -> None:
    """Writes the status of a server that has stopped."""
    status = {"format": run_folder.FORMAT_VERSION, **server.status()}
    path = folder / run_folder.SERVER_STATUS
    try:
        write_atomically(path, json.dumps(status, indent=2).encode())
    except OSError as error:
        log.warning("cannot write %s: %s", path, error.strerror)


def learner(config: ConfigSource, code: UserCode, **options: Any) -> None:
    """Sets this process up, and then does what `learn` does."""
    process.prepare(threads=None)
    replace(code, library=None).load()
    learn(config, code, **options)


def learn(
    config: ConfigSource,
    code: UserCode,
    *,
    name: str,
    server: ServerLink,
    metrics: str | None,
    out: Path | None,
    local_rank: "LocalRank | None" = None,
) -> None:
    """Runs the config's learner of that name, or one rank of it, until the run is done.

    The library of `code` is loaded only to evaluate the policy, or offline to see its spaces.
    """
    from millpond.launch.folders import open_run_folder
    from millpond.launch.resuming import read_config, with_saved_architecture
    from millpond.launch.trackers import open_trackers
    from millpond_learner.trackers.base import check_trackers

    if out and name != MAIN:
        out = out / name
    is_first_rank = _rank_of_this_process(local_rank) == 0
    settings = read_config(config.source, config.overrides, out, may_be_new=is_first_rank)
    if name not in settings.learners:
        raise ConfigError(f'the config has no learner "{name}"{suggest(name, settings.learners)}')
    split_addresses(server.address)
    if not is_first_rank:
        _follow(settings, name, server, metrics, local_rank)
        return
    check_trackers(settings.run.trackers)
    with open_run_folder("learner", out, config.source, settings) as folder:
        log.info("writing to %s", folder)
        record_plugins(folder, code)
        if waste := settings.foreseen_waste(name):
            log.warning("%s", waste)

        import torch

        from millpond.launch.offline import find_spaces
        from millpond_learner import ranks
        from millpond_learner.loop import run_learner

        job = with_saved_architecture(settings, folder, name).job(name, folder)
        if job.learner.threads:
            torch.set_num_threads(job.learner.threads)
        if server.direct:  # Breakpoints and tracebacks need code that runs as it is written.
            job = replace(job, learner=job.learner.model_copy(update={"compile": False}))
        with ExitStack() as stack:
            trackers = stack.enter_context(open_trackers(settings, folder, code))
            client, registry = stack.enter_context(connected(server, metrics))
            stack.enter_context(ranks.joined(job.learner.device, local_rank))
            evaluator = None
            if job.leads and settings.evaluation.every_steps:
                evaluator = stack.enter_context(_evaluator(settings, folder, code, server, client))
            reports_spaces = job.leads and settings.run.is_offline
            finder = partial(find_spaces, settings, code, client) if reports_spaces else None
            run_learner(client, job, registry, evaluator, finder, trackers)


def _evaluator(
    settings: "Config", folder: Path, code: UserCode, server: ServerLink, client: "RunClient"
) -> "AbstractContextManager[Evaluator]":
    from millpond.launch.evaluator import EvaluatorProcess, InProcessEvaluator, Task

    task = Task.of(settings, folder)
    if server.direct:
        return closing(InProcessEvaluator(task, client))
    return closing(EvaluatorProcess(task, code, client))


def _rank_of_this_process(local_rank: "LocalRank | None") -> int:
    """Says which rank this is before torch is imported, from `train` or torchrun's variables."""
    if local_rank:
        return local_rank.rank
    return int(os.environ.get("RANK", 0)) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else 0


def _follow(
    settings: "Config",
    name: str,
    server: ServerLink,
    metrics: str | None,
    local_rank: "LocalRank | None",
) -> None:
    """Runs a rank after the first, which leaves the run's folder alone."""
    import torch

    from millpond_learner import ranks
    from millpond_learner.follower import follow

    job = settings.job(name, folder=Path())
    if job.learner.threads:
        torch.set_num_threads(job.learner.threads)
    # Health checks use this port. Only one of a machine's ranks can have it.
    has_the_port = not local_rank and os.environ.get("LOCAL_RANK", "0") == "0"
    with (
        connected(server, metrics if has_the_port else None) as (client, _),
        ranks.joined(job.learner.device, local_rank),
    ):
        follow(client, job)


def actor(
    code: UserCode,
    *,
    server: ServerLink,
    metrics: str | None,
    lanes: int | None = None,
    changes: Mapping[str, Any] | None = None,
    linger: bool = False,
) -> None:
    """Steps the run's environment until the run finishes, under a watchdog.

    Args:
        lanes: Replaces the run's `env.lanes` on this machine.
        changes: Replaces keys of the run's [actor] section on this machine.
        linger: Whether to stay, after the run, until the server stops.
    """
    process.prepare(threads=1)
    heartbeat = watchdog.fork_watched_child()
    code.load()
    from millpond_actor.settings import ActorSettings

    changes = dict(changes or {})
    split_addresses(server.address)
    ActorSettings.parse(changes, "actor")

    from millpond_actor.loop import run_actor

    with connected(server, metrics) as (client, registry):
        run_actor(client, lanes, changes, registry, heartbeat)
        if linger:
            log.info("staying until the server stops")
            with suppress(ServerUnavailableError):
                while client.totals(retry=False)["finished"]:
                    time.sleep(1)


@contextmanager
def connected(
    server: ServerLink, metrics: str | None
) -> Iterator[tuple["RunClient", "CollectorRegistry"]]:
    """Yields a client of the server, and a registry that is served at `metrics`."""
    from prometheus_client import CollectorRegistry, disable_created_metrics

    from millpond_core.client.run import RunClient
    from millpond_core.system.metrics import serve_metrics

    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    with (
        serve_metrics(registry, metrics),
        RunClient(
            server.address,
            **vars(server.access),
            connect_timeout=server.timeout,
            reconnect_timeout=server.timeout,
        ) as client,
    ):
        if server.direct:
            client.go_direct(server.direct)
        yield client, registry
