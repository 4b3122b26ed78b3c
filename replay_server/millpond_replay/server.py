"""A replay server, on background threads of whichever process makes it."""

import asyncio
import functools
import logging
import math
import threading
from collections.abc import Coroutine, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_health.v1.health import SERVICE_NAME as HEALTH_SERVICE
from grpc_health.v1.health import aio as health_aio
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry

from millpond_core.access import ServerAccess
from millpond_core.address import DEFAULT_ADDRESS, Address
from millpond_core.errors import ConfigError
from millpond_core.files import locked
from millpond_core.metrics import serve_metrics
from millpond_core.proto import replay_pb2 as pb
from millpond_core.run_folder import SNAPSHOTS
from millpond_core.status import status_to_dict
from millpond_core.wire import KEEPALIVE
from millpond_replay.auth import RequireToken
from millpond_replay.broker import Broker
from millpond_replay.calls import handler_of
from millpond_replay.ledger import Ledger
from millpond_replay.metrics import StatusCollector
from millpond_replay.service import Service
from millpond_replay.settings import ServerSettings
from millpond_replay.snapshots.contents import restore
from millpond_replay.snapshots.folder import SnapshotFolder
from millpond_replay.snapshots.taker import Taker
from millpond_replay.status import Monitor
from millpond_replay.table import Table
from millpond_replay.windows.store import WindowStore
from millpond_replay.worker import Worker

T = TypeVar("T")
log = logging.getLogger("millpond")

_SERVICE = pb.DESCRIPTOR.services_by_name["Replay"].full_name
_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would silently share the port
    **KEEPALIVE,
    "grpc.http2.min_ping_interval_without_data_ms": 1_000,  # lets clients ping
}


class Server:
    """Serves `tables` from the moment it is made until it is closed.

    Port 0 picks a free port; `address`, `metrics_address` and `health_address` say which. An
    address that is not loopback needs a `token`, or `insecure=True`. `tls_cert` and `tls_key` are
    PEM files. `health` is a further port that answers only gRPC health checks, and never with TLS.
    It keeps snapshots in the folder `out`, and starts from the newest there. `settings` are the
    keys of a config's [server] section.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        address: str = DEFAULT_ADDRESS,
        *,
        token: str | None = None,
        insecure: bool = False,
        tls_cert: str | Path | None = None,
        tls_key: str | Path | None = None,
        metrics: str | None = None,
        health: str | None = None,
        out: str | Path | None = None,
        **settings: Any,
    ) -> None:
        listen, access = Address.parse(address), ServerAccess(token, insecure, tls_cert, tls_key)
        access.check_listening(listen)
        tables = list(tables)
        _check_tables(tables)
        limits, run = ServerSettings.parse(settings, "server"), pb.Run()
        listen.check_free()  # before a restore, which may be long
        with ExitStack() as stack:
            for table in tables:
                table._served = True
                stack.callback(setattr, table, "_served", False)
            folder = None if out is None else Path(out).resolve()
            if folder:
                stack.enter_context(locked(folder, "replay server"))
            broker = Broker([table._store for table in tables], limits, Ledger(folder))
            snapshots = (
                SnapshotFolder(folder / SNAPSHOTS, limits.snapshots_kept) if folder else None
            )
            saved_at = _resume(broker, run, tables, folder, snapshots)
            stack.callback(broker.ledger.close)
            stack.callback(broker.forget_writers, math.inf)
            worker = Worker(broker.pump)
            stack.callback(worker.close)
            self._taker = Taker(snapshots, broker, run, worker)
            self._taker.newest_at = saved_at
            stack.callback(self._taker.close)
            stack.callback(lambda: worker.call(broker.end_calls).result())
            self._monitor = Monitor(broker, worker, self._taker)
            sampling = asyncio.run_coroutine_threadsafe(self._monitor.keep_history(), _loop())
            stack.callback(sampling.cancel)
            service = Service(broker, worker, self._monitor, self._taker, run)
            self.address = _serve(stack, listen, access, service)
            registry = CollectorRegistry()
            registry.register(StatusCollector(self._monitor))
            self.metrics_address = stack.enter_context(serve_metrics(registry, metrics))
            self.health_address = None
            if health is not None:
                probed = Address.parse(health, default_port=None)
                self.health_address = _serve(stack, probed, ServerAccess(), None)
            self._stack = stack.pop_all()

    def status(self) -> dict[str, Any]:
        """The same data as `Client.status`."""
        return status_to_dict(self._monitor.read())

    def snapshot(self) -> Path:
        """Takes one now, while writers and samplers go on, and returns its path."""
        return self._taker.take()

    def close(self) -> None:
        """Ends every call, and takes a last snapshot if it has a folder. The tables keep what they
        hold, and can be used in-process again.
        """
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _resume(
    broker: Broker,
    run: pb.Run,
    tables: list[Table],
    folder: Path | None,
    snapshots: SnapshotFolder | None,
) -> float | None:
    """Restores the newest snapshot and returns its time, if there is one; and begins an epoch."""
    saved_at = None
    try:
        if snapshots and (found := snapshots.newest_good()):
            # A table that this process has kept is at least as new as its snapshot.
            restore(broker, run, found, [table.name for table in tables if table._folder == folder])
            saved_at = found.path.stat().st_mtime
            held = ", ".join(f"{len(table):,} steps of {table.name}" for table in tables)
            log.info("restored %s from %s", held, found.path)
        broker.ledger.begin()
        if snapshots:
            snapshots.begin()
    except OSError as error:
        raise ConfigError(f"cannot use the snapshots in {folder}: {error}") from None
    for table in tables:
        table._folder = folder
        if isinstance(store := table._store, WindowStore):
            store.keys.begin(broker.ledger.epoch, store.inserted)
    return saved_at


def _serve(stack: ExitStack, listen: Address, access: ServerAccess, service: Service | None) -> str:
    """Serves health, and `service` if there is one, until `stack` closes. Returns the address."""
    server, checks, port = _run(_start(listen, access, service))
    stack.callback(lambda: _run(_stop(server, checks)))
    return str(Address(listen.host, port))


async def _start(
    listen: Address, access: ServerAccess, service: Service | None
) -> tuple[grpc.aio.Server, Any, int]:
    listen.check_free()
    interceptors = [RequireToken(access.token)] if access.token else []
    server = grpc.aio.server(options=list(_OPTIONS.items()), interceptors=interceptors)
    checks = health_aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    if service:
        server.add_generic_rpc_handlers([handler_of(service)])
        names = [_SERVICE, HEALTH_SERVICE, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
    try:
        if pair := access.key_and_chain():
            port = server.add_secure_port(str(listen), grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(str(listen))
    except RuntimeError:
        raise ConfigError(f"cannot listen on {listen}") from None
    await checks.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
    await server.start()
    return server, checks, port


async def _stop(server: grpc.aio.Server, checks: Any) -> None:
    await checks.enter_graceful_shutdown()
    await server.stop(grace=None)
    await asyncio.sleep(0)  # lets the cancelled calls hand their sessions back to the worker


def _check_tables(tables: list[Table]) -> None:
    names = [table.name for table in tables]
    if not names:
        raise ConfigError("a server needs at least one table")
    for table in tables:
        if names.count(table.name) > 1:
            raise ConfigError(f'two tables are named "{table.name}"')
        if table._served:
            raise ConfigError(f'table "{table.name}" belongs to another running server')


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """All servers of a process share a loop, because grpc.aio has one poller for the process."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="millpond-grpc", daemon=True).start()
    return loop


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()
