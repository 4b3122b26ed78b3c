"""What the commands for single services do. Each imports torch only once its input is good."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from prometheus_client import CollectorRegistry, disable_created_metrics

from millpond import sources
from millpond.config import Config, parse_server, parse_tables
from millpond.folders import run_folder_of
from millpond_actor.pulse import Pulse
from millpond_actor.settings import ActorSettings, EnvSettings
from millpond_core import run_folder
from millpond_core.access import ClientAccess, ServerAccess
from millpond_core.address import Address
from millpond_core.errors import ConfigError, ServerUnavailableError, suggest
from millpond_core.files import write_atomically
from millpond_core.metrics import serve_metrics
from millpond_core.settings import MAIN

if TYPE_CHECKING:
    from millpond_core.client.client import Client

log = logging.getLogger("millpond")


class Joining(NamedTuple):
    """How a learner or an actor reaches its server, and serves its metrics."""

    server: str
    access: ClientAccess
    timeout: float
    metrics: str | None


def replay_server(
    sections: sources.Sections,
    listen: str,
    access: ServerAccess,
    metrics: str | None,
    health: str | None,
    out: Path | None,
) -> None:
    settings, own = parse_tables(sections), parse_server(sections).model_dump()
    access.check_listening(Address.parse(listen))
    if not out:
        log.warning("with no --out, this server keeps no snapshots")

    from millpond_replay.path_table import PathTable
    from millpond_replay.server import Server
    from millpond_replay.window_table import WindowTable

    kinds = {"path": PathTable, "window": WindowTable}
    tables = [kinds[s.kind](name, **s.model_dump(exclude={"kind"})) for name, s in settings.items()]
    server = Server(tables, listen, **vars(access), metrics=metrics, health=health, out=out, **own)
    with server, suppress(KeyboardInterrupt):
        held = ", ".join(f"{table.name} on {table.device}" for table in tables)
        log.info("listening on %s with %s", server.address, held)
        while True:
            time.sleep(0.1)  # a signal that lands on another thread does not cut a wait short
    if out:
        status = {"format": run_folder.FORMAT_VERSION, **server.status()}
        write_atomically(out / run_folder.SERVER_STATUS, json.dumps(status, indent=2).encode())


def learner(
    source: str,
    config: Config,
    name: str,
    joining: Joining,
    out: Path | None,
) -> None:
    if name not in config.learners:
        raise ConfigError(f'the config has no learner "{name}"{suggest(name, config.learners)}')
    Address.parse(joining.server)
    settings = config.learners[name]
    with run_folder_of(
        "learner", out if out is None or name == MAIN else out / name, source, config
    ) as folder:
        log.info("writing to %s", folder)

        import torch

        from millpond_learner.loop import Job, run_learner

        if settings.threads:
            torch.set_num_threads(settings.threads)
        for_actors = config.assignment.to_json(), config.assignment.fingerprint
        job = Job(name, settings, config.policy, config.run, *for_actors, folder)
        with _joined(joining) as (client, registry):
            run_learner(client, job, registry)


def actor(
    joining: Joining, lanes: int | None, changes: dict[str, Any], linger: bool, pulse: Pulse
) -> None:
    Address.parse(joining.server)
    ActorSettings.parse(changes, "actor")

    from millpond_actor.loop import run_actor

    with _joined(joining) as (client, registry):
        run_actor(client, lanes, changes, registry, pulse)
        if linger:
            log.info("staying until the server stops")
            with suppress(ServerUnavailableError):
                while client._connection.status(brief=True, retry=False)["finished"]:
                    time.sleep(1)


@contextmanager
def _joined(joining: Joining) -> Iterator[tuple["Client", CollectorRegistry]]:
    from millpond_core.client.client import Client

    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry, (server, access, seconds, metrics) = CollectorRegistry(), joining
    with (
        serve_metrics(registry, metrics),
        Client(
            server, **vars(access), connect_timeout=seconds, reconnect_timeout=seconds
        ) as client,
    ):
        yield client, registry


def evaluate(
    folder: Path, episodes: int, seed: int, deterministic: bool, video: Path | None = None
) -> dict[str, Any]:
    for name in (run_folder.CONFIG, run_folder.POLICY):
        if not (folder / name).is_file():
            raise ConfigError(f"{folder} is not the folder of a trained run: it has no {name}")

    from millpond_actor import evaluate
    from millpond_core.manifest import read_manifest
    from millpond_core.policies.file import load_policy

    env = EnvSettings.parse(sources.read(folder / run_folder.CONFIG).get("env", {}), "env")
    policy = load_policy(folder)
    if video:
        evaluate.film(policy, env, seed, deterministic, video)
    return evaluate.evaluate(policy, env, episodes, seed, deterministic, read_manifest(folder))
