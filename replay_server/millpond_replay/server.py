"""A replay server, on background threads of whichever process makes it."""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from prometheus_client import CollectorRegistry

from millpond_core.errors import ConfigError
from millpond_core.system.access import ServerAccess
from millpond_core.system.activity import busy
from millpond_core.system.address import DEFAULT_ADDRESS, Address
from millpond_core.system.files import locked
from millpond_core.system.forks import Owner
from millpond_core.system.metrics import serve_metrics
from millpond_core.system.run_folder import SNAPSHOTS, folder_of_shard
from millpond_core.system.shard import Shard
from millpond_core.system.stopping import saving
from millpond_core.wire.messages import status_to_dict
from millpond_replay.flow.broker import Broker
from millpond_replay.flow.table_thread import TableThread
from millpond_replay.monitor.metrics import StatusCollector
from millpond_replay.monitor.status import Monitor
from millpond_replay.rpc.budget import Budgets
from millpond_replay.rpc.direct import DirectCalls, StoppableClock
from millpond_replay.rpc.listener import event_loop, listening
from millpond_replay.rpc.service import Service
from millpond_replay.run.ledger import Ledger
from millpond_replay.run.run import Run
from millpond_replay.settings import ServerSettings
from millpond_replay.snapshots.contents import restore
from millpond_replay.snapshots.folder import SnapshotFolder
from millpond_replay.snapshots.snapshotter import Snapshotter
from millpond_replay.tables.table import Table, lend

log = logging.getLogger("millpond")

_REWIND_SECONDS = 1.0
_LOSS = "the unserved paths, and the windows since the last snapshot, are lost"


class Server:
    """Serves tables over gRPC, on background threads, from the moment it is made until `close`.

    Args:
        tables: The tables to serve. Their own methods cannot be used until the server closes.
        address: The HOST:PORT to listen on. Port 0 picks a free one.
        token: A secret that clients must give. An address that is not loopback needs one. On
            loopback the server otherwise makes one, which its own user's clients find.
        insecure: Lets anyone in who can reach the address, unless there is a `token`.
        tls_cert: A PEM file with the server's certificate. Giving it turns TLS on.
        tls_key: A PEM file with that certificate's key.
        metrics: A HOST:PORT on which to serve Prometheus metrics.
        health: A further HOST:PORT that answers only gRPC health checks, and never with TLS.
        out: A folder for snapshots. The server starts from the newest one there.
        shard: Makes this one of several servers that share a run, given as "I/N". Its snapshots go
            into the folder shard-I inside `out`.
        **settings: The keys of a config's [server] section.

    Attributes:
        address: The HOST:PORT that it listens on, with the port that it took.
        metrics_address: The same for `metrics`, or None.
        health_address: The same for `health`, or None.

    Raises:
        ConfigError: An argument is wrong, an address or the folder is in use, or the snapshot does
            not fit the tables.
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
        shard: str | None = None,
        **settings: Any,
    ) -> None:
        listen = Address.parse(address)
        access = ServerAccess(token, insecure, tls_cert, tls_key)
        access.check_listening(listen)
        tables = list(tables)
        _check_names(tables)
        own_settings = ServerSettings.parse(settings, "server")
        if kept := set(own_settings.drop_tables) & {table.name for table in tables}:
            raise ConfigError(
                f'server.drop_tables has "{min(kept)}", which this server has too: that key is for '
                "tables that have been taken out. Client.clear empties one that stays"
            )
        place = Shard.parse(shard)
        folder = None if out is None else folder_of_shard(Path(out).resolve(), place)
        # The stack is unwound by `close`, so the server stops in the reverse of this order.
        with ExitStack() as stack:
            stores = [stack.enter_context(lend(table)) for table in tables]
            listen.check_free()  # This comes before a restore, which may be long.
            snapshots = None
            if folder:
                stack.enter_context(locked(folder, "replay server"))
                snapshots = SnapshotFolder(folder / SNAPSHOTS, own_settings.snapshots_kept)
            ledger = Ledger(folder, place)
            clock = StoppableClock()
            broker = Broker(stores, Run(ledger, own_settings.max_policy_bytes), own_settings, clock)
            saved_at = _resume(broker, snapshots, folder) if snapshots else None
            draw_stores = broker.feeds.draw_stores(broker.feeds)
            for draw_store in draw_stores:
                draw_store.become(place)
            for store in stores:
                store.ensure_loaded()
            # `snapshots.begin` takes away the mark that lets a snapshot's paths be restored.
            # So stop signals are held until `starting.close`, when a stop can take a new final one.
            starting = stack.enter_context(ExitStack())
            starting.enter_context(saving(_LOSS))
            ledger.begin()
            if snapshots:
                snapshots.begin()
            for store in stores:
                store.folder = folder
            for draw_store in draw_stores:
                draw_store.begin_epoch(ledger.epoch)
            stack.callback(ledger.close)
            stack.callback(broker.end_lanes)

            table_thread = TableThread(pump=broker.pump)
            stack.callback(table_thread.close)
            self._snapshotter = Snapshotter(snapshots, broker, table_thread, saved_at)
            stack.callback(self._snapshotter.close)
            stack.callback(lambda: table_thread.call(broker.end_calls).result())

            loop = event_loop()
            budgets = Budgets(own_settings.max_in_flight_bytes)
            self._monitor = Monitor(broker, table_thread, self._snapshotter, lambda: budgets.held)
            self._direct_calls = DirectCalls(broker, table_thread, self._monitor, clock)
            history = asyncio.run_coroutine_threadsafe(self._monitor.keep_history(), loop)
            stack.callback(history.cancel)
            service = Service(
                broker, table_thread, self._monitor, budgets, self._snapshotter.take, loop
            )
            self.address = stack.enter_context(listening(listen, access, service))
            stack.callback(_stop_serving, broker, table_thread)
            registry = CollectorRegistry()
            registry.register(StatusCollector(self._monitor))
            self.metrics_address = stack.enter_context(serve_metrics(registry, metrics))
            self.health_address = None
            if health is not None:
                probed = Address.parse(health, default_port=None)
                self.health_address = stack.enter_context(listening(probed, ServerAccess(), None))
            starting.close()
            self._loss = _LOSS if snapshots else None
            self._owner = Owner()
            self._stack = stack.pop_all()

    def status(self) -> dict[str, Any]:
        """Returns the server's counters and rates, as `Client.status` does."""
        return status_to_dict(self._monitor.read())

    def snapshot(self) -> Path:
        """Takes a snapshot now, while writers and samplers go on.

        Returns:
            The snapshot's path, once it is on the disk.

        Raises:
            MillpondError: The server has no `out`, or could not write to it.
        """
        return self._snapshotter.take()

    def close(self) -> None:
        """Ends every call, and takes a last snapshot if the server has an `out`.

        The tables keep what they hold, and can be used in-process again. In a forked child this
        does nothing, since the server is its parent's.

        Raises:
            MillpondError: The last snapshot could not be written.
        """
        if self._owner.is_elsewhere:
            return
        with saving(self._loss):
            self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _stop_serving(broker: Broker, table_thread: TableThread) -> None:
    """Gives samplers a moment to say which batches they have used, so that none stays in doubt."""
    deadline = time.monotonic() + _REWIND_SECONDS
    while not table_thread.call(broker.stop_serving).result() and time.monotonic() < deadline:
        time.sleep(0.005)


def _resume(broker: Broker, snapshots: SnapshotFolder, folder: Path | None) -> float | None:
    """Restores the newest good snapshot, if there is one, and returns when it was taken."""
    stores = [feed.store for feed in broker.feeds.values()]
    found = snapshots.newest_good()
    if found is None:
        return None
    # A table that this process has kept is at least as new as its snapshot.
    with busy("restoring a snapshot of the tables"):
        restore(broker, found, kept=[store.name for store in stores if store.folder == folder])
    held = ", ".join(f"{store.held:,} steps of {store.name}" for store in stores)
    log.info("restored %s from %s", held, found.path)
    return found.saved_at


def _check_names(tables: Sequence[Table]) -> None:
    names = [table.name for table in tables]
    if not names:
        raise ConfigError("a server needs at least one table")
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f'two tables are named "{name}"')
