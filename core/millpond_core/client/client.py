"""The client: writers, samplers and policies over one connection."""

import math
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from numbers import Integral, Real
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from millpond_core.client import table_calls
from millpond_core.client.batches.mixing import split_size
from millpond_core.client.batches.stream_sampler import StreamSampler
from millpond_core.client.connection import Connection, check_timeouts
from millpond_core.client.frameworks import Delivery, dump_weights, framework_named
from millpond_core.client.publisher import Publisher, SharedPublisher
from millpond_core.client.sampler import Sampler
from millpond_core.client.servers import Servers, connect
from millpond_core.client.watcher import TimedWatcher, Versions
from millpond_core.client.writer import PolicyVersion, Writer
from millpond_core.data.batch import Batch, FlatBatch
from millpond_core.data.episodes import episodes_in
from millpond_core.errors import ConfigError, MillpondError, check_name
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.access import ClientAccess
from millpond_core.system.address import DEFAULT_ADDRESS, split_addresses
from millpond_core.system.allocator import keep_large_blocks
from millpond_core.system.forks import Owner
from millpond_core.system.limits import check_size
from millpond_core.system.run_info import RunInfo
from millpond_core.system.settings import DEFAULT_CHUNK_LENGTH, DEFAULT_PREFETCH, MAIN
from millpond_core.wire import invitation

if TYPE_CHECKING:
    import torch

_W = TypeVar("_W", bound=Writer)


class Client:
    """A connection to a replay server. If it loses the server, it reconnects and goes on.

    Threads may share a client, each with its own writers and samplers. For another process, pickle
    it: the copy, which has the token, makes a connection of its own. Start that process by "spawn",
    because a forked child cannot use gRPC. There, its parent's client and streams raise.

    Args:
        address: The server's HOST:PORT. Or those of all the shards, in their order, as a list or
            with commas between them.
        token: The server's token. One that a server on loopback has made is found without this.
        tls_ca: A PEM file of the certificates to trust. Giving it turns TLS on.
        tls_name: The name in the server's certificate, if that is not the host in `address`.
        connect_timeout: How many seconds to wait for the server at first.
        reconnect_timeout: How many seconds to keep trying after the connection breaks. Any method
            raises `ServerUnavailableError` after that.
        framework: With "numpy", batches and weights are NumPy arrays, and torch is not imported.
        shared_memory: Whether writers, samplers and publishing may go through shared memory, where
            the server is on the same machine. They behave the same either way.

    Attributes:
        address: The server's address, or those of the shards with commas between them.

    Raises:
        ConfigError: The address, the token or the TLS settings are wrong.
        ServerUnavailableError: No server answered within `connect_timeout`.
    """

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        token: str | None = None,
        tls_ca: str | Path | None = None,
        tls_name: str | None = None,
        connect_timeout: float = 30.0,
        reconnect_timeout: float = 60.0,
        framework: Literal["torch", "numpy"] = "torch",
        shared_memory: bool = True,
    ) -> None:
        self._framework = framework_named(framework)
        self._make_a_copy = partial(
            type(self),
            address,
            token=token,
            tls_ca=tls_ca and Path(tls_ca).absolute(),
            tls_name=tls_name,
            connect_timeout=connect_timeout,
            reconnect_timeout=reconnect_timeout,
            framework=framework,
            shared_memory=shared_memory,
        )
        if not isinstance(shared_memory, bool):
            raise ConfigError(f"shared_memory is True or False, not {shared_memory!r}")
        keep_large_blocks()
        access = ClientAccess(token, tls_ca, tls_name, shared_memory and invitation.is_allowed())
        check_timeouts(connect_timeout, reconnect_timeout)
        addresses = split_addresses(address)
        self.address = ",".join(addresses)
        self._servers = connect(addresses, access, connect_timeout, reconnect_timeout)
        self._streams: list[Writer | Sampler] = []
        self._publishers: dict[str, Publisher | SharedPublisher] = {}
        self._lock = threading.Lock()
        self._owner = Owner()
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make_a_copy, ()

    def writer(
        self,
        tables: str | Sequence[str],
        *,
        lanes: int | None = None,
        chunk_length: int = DEFAULT_CHUNK_LENGTH,
        policy: str = MAIN,
        timeout: float | None = None,
        name: str | None = None,
    ) -> Writer:
        """Opens a writer for one set of lanes.

        Args:
            tables: The table or tables that get each of its chunks.
            lanes: The number of lanes, which sizes its credit. By default its first chunk decides.
            chunk_length: The steps of each lane that it asks credit for, and that `append` gathers.
            policy: The name of the policy that `next_policy` returns.
            timeout: How many seconds a call may wait for room or credit. None waits for ever.
            name: Its label in the status and in metrics; by default the host name and process id.

        Raises:
            ConfigError: The server has no such table, or an argument is wrong.
        """
        check_name("policy", policy or MAIN)
        check_name("writer", name or "")
        opening = pb.WriteRequest.Open(tables=_names("table", tables), policy=policy, name=name)
        return self._open_writer(Writer, opening, lanes, chunk_length, timeout)

    def sample(
        self,
        table: str | Mapping[str, float],
        size: int | None = None,
        *,
        length: int | None = None,
        fields: str | Sequence[str] | None = None,
        shares: Mapping[str, float] | None = None,
        beta: float | None = None,
        transitions: bool = False,
        device: "str | torch.device" = "cpu",
        prefetch: int = DEFAULT_PREFETCH,
        timeout: float | None = None,
        compress: bool = True,
        group: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> Sampler:
        """Opens a stream of batches.

        A path table's fields come as [size, ...], and a window table's as
        [size, history + window, ...].

        Args:
            table: The table's name. Or the names of several window tables, each with its share of
                every batch. Such a batch has the fields that all of them have.
            size: The steps in a batch, or from a window table the windows. With None, a path table
                serves all the steps that are ready.
            length: Has a path table serve padded, time-major sequences of this length, as
                [length, size / length, ...].
            fields: The dotted names, or prefixes, of the fields to fetch; by default all.
            shares: Replaces a window table's shares of a batch by source.
            beta: Replaces a window table's exponent of importance weights.
            transitions: Fetches only what an n-step target reads of each pair such as `obs` and
                `next_obs`: the window's first `obs`, and the `next_obs` of its last unmasked step.
                Each of the two is then [size, 1, ...].
            device: Where the batches' tensors go.
            prefetch: How many batches the server sends ahead of need, up to 64.
            timeout: How many seconds each `next` may wait. None waits for ever.
            compress: Whether batches may travel compressed. They arrive the same either way.
            group: Names samplers that take their batches together, as the ranks of one learner do.
                All of them get their next batch or none does, and they end together. Each has its
                own `size`, and credit covers the sum.
            rank: This sampler's place in the group, from 0.
            world_size: How many samplers the group has.

        Raises:
            ConfigError: The server has no such table or field, the batch is too large, or an
                argument does not suit the kind of table.
        """
        _check_counts(size=size, length=length, prefetch=prefetch)
        _check_timeout(timeout)
        delivery = device if isinstance(device, Delivery) else self._framework.delivery(device)
        opening = pb.SampleRequest.Open(
            length=length,
            fields=_fields(fields),
            transitions=bool(transitions),
            prefetch=prefetch,
            uncompressed=not compress,
        )
        if (group, rank, world_size) != (None, None, None):
            opening.seat.CopyFrom(_seat(group, rank, world_size))
        try:
            if beta is not None:
                opening.beta = beta
            if shares is not None:
                opening.shares.CopyFrom(pb.SampleRequest.Shares(by_source=shares))
        except (TypeError, ValueError):
            raise ConfigError("beta is a number, and shares maps sources to numbers") from None
        openings: dict[str, pb.SampleRequest.Open | None] = {}
        servers = self._live_servers()
        is_a_mix = isinstance(table, Mapping)
        shards = len(servers.connections)
        sizes = split_size(table, size, shards) if isinstance(table, Mapping) else {table: size}
        for name, count in sizes.items():
            check_name("table", name)
            openings[name] = None
            if count == 0:
                servers.describe(name)  # A table with no share must still exist.
                continue
            openings[name] = own = pb.SampleRequest.Open(table=name, size=count)
            own.MergeFrom(opening)
        sampler = StreamSampler(
            servers,
            openings,
            is_a_mix=is_a_mix,
            delivery=delivery,
            timeout=timeout,
            published=self._published,
        )
        self._close_with_client(sampler)
        return sampler

    def top_priorities(
        self, table: str, count: int, *, fields: str | Sequence[str] | None = None
    ) -> Batch:
        """Fetches a window table's windows of highest priority. It changes and counts nothing.

        Args:
            table: The table's name.
            count: The most windows to return.
            fields: As for `sample`.

        Returns:
            A batch on the CPU of [up to count, window, ...], with the highest priority first.

        Raises:
            ConfigError: The server has no such window table or field, or the batch is too large.
        """
        check_name("table", table)
        _check_counts(count=count)
        request = pb.TopPrioritiesRequest(table=table, count=count, fields=_fields(fields))
        delivery = self._framework.delivery("cpu")
        parts = self._live_servers().on_every(partial(table_calls.top_priorities, request=request))
        return delivery.make_batch(table_calls.highest_of(parts, count))

    def episodes(self, table: str, *, fields: str | Sequence[str] | None = None) -> Iterator[Batch]:
        """Reads all that a window table holds. It changes and counts nothing.

        Writers go on meanwhile. Steps that come later are left out, as are those that are
        overwritten before their turn.

        Args:
            table: The table's name.
            fields: As for `sample`.

        Returns:
            An iterator of each episode or part of one, oldest first, as a mapping of [T, ...] NumPy
            arrays. Its `info` has a `mask`, a `version`, a `first` and a `key` for each step.

        Raises:
            ConfigError: The server has no such window table or field.
            ServerUnavailableError: The connection broke. Reading must then start again.
        """
        check_name("table", table)
        request = pb.ReadEpisodesRequest(table=table, fields=_fields(fields))

        def ready(connection: Connection) -> Iterator[FlatBatch]:
            table_calls.describe(connection, table)  # This fails now if the reading would.
            return table_calls.read_episodes(connection, request)

        return episodes_in(chain.from_iterable(self._live_servers().on_every(ready)))

    def describe(self, table: str) -> dict[str, Any]:
        """Fetches a table's settings and spec.

        Args:
            table: The table's name.

        Returns:
            `settings` has the keys of the table's section in a config. `spec` and `state_spec` are
            nested mappings of `Field`s, or None. `dataset` has the spaces of one that was loaded.
        """
        check_name("table", table)
        return self._live_servers().describe(table).for_users()

    def clear(self, table: str) -> None:
        """Empties a table. Its spec stays, and its writers and samplers go on.

        A window table waits for `min_size` again, though a sampler keeps what it has prefetched.
        Steps that a writer has yet to flush arrive afterwards.

        Args:
            table: The table's name.
        """
        check_name("table", table)
        self._live_servers().on_every(partial(table_calls.clear, table=table))
        for stream in self._streams:
            if isinstance(stream, StreamSampler):
                stream.note_cleared(table)

    def publish(self, weights: Mapping[str, Any], *, name: str = MAIN) -> int:
        """Makes a state dict the newest version of a policy.

        A name belongs to the first client that publishes it, until that client closes.

        Args:
            weights: Tensors by name, on any device, or NumPy arrays. Tied ones travel once.
            name: The policy's name.

        Returns:
            The new version. Versions count from 1, may leap, and never go back.

        Raises:
            MillpondError: Another client has this name, or the weights are too large.
        """
        return self._publish(weights, name, after_version=0, resumes=False)

    def watch(self, name: str = MAIN, *, timeout: float | None = None) -> Iterator[PolicyVersion]:
        """Follows a policy without taking credit, until the run finishes or the client is closed.

        Args:
            name: The policy's name.
            timeout: How many seconds each `next` may wait before it raises `TimeoutError`. It can
                then be called again, so a timeout of 0 polls. None waits for ever.

        Returns:
            An iterator of the newest `(version, weights)`, and then of each newer one. A slow
            reader misses versions.
        """
        if timeout in (None, math.inf):
            return self._versions(name)
        _check_timeout(timeout)
        servers = self._live_servers()

        def exists() -> bool:
            statuses = filter(None, (each.probe() for each in servers.connections))
            return any((name or MAIN) in each["policy_versions"] for each in statuses)

        watcher = TimedWatcher(self._versions(name), name or MAIN, timeout or 0.0)
        watcher.wait_for_the_first(exists)
        return watcher

    def snapshot(self) -> str:
        """Has the server take a snapshot, and waits until that is on its disk.

        Returns:
            The snapshot's path on the server, or a line with that for each shard.

        Raises:
            MillpondError: The server has no folder for snapshots, or could not write to it.
        """
        return "\n".join(self._live_servers().on_every(table_calls.take_snapshot))

    def finish(self) -> None:
        """Marks the run finished: `next_policy` returns None, and samplers end as they run dry."""
        self._live_servers().update_run(RunInfo(finished=True))

    def status(self) -> dict[str, Any]:
        """Returns the server's counters and rates, as `millpond status --json` prints them."""
        return self._live_servers().status()

    def close(self) -> None:
        """Closes every writer and sampler that is still open, and then the connection."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._owner.is_elsewhere:
            return
        self._closed = True
        stack = ExitStack()
        stack.callback(self._servers.close)
        for publisher in list(self._publishers.values()):
            stack.callback(publisher.close)
        for stream in self._streams:
            stack.push(stream)
        stack.__exit__(kind, error, traceback)

    def _live_servers(self) -> Servers:
        self._owner.check()
        if self._closed:
            raise MillpondError("this client is closed")
        return self._servers

    def _close_with_client(self, stream: Writer | Sampler) -> None:
        with self._lock:
            self._streams = [*(each for each in self._streams if not each.closed), stream]

    def _published(self, name: str) -> int:
        """Returns the newest version that this client has published under a name, or else 0."""
        publisher = self._publishers.get(name)
        return publisher.version if publisher and not publisher.ended else 0

    def _versions(self, name: str) -> Versions:
        check_name("policy", name or MAIN)
        servers = self._live_servers()
        try:
            yield from servers.follow(name, self._framework.load_weights)
        except MillpondError:
            if not self._closed:
                raise

    def _open_writer(
        self,
        kind: Callable[..., _W],
        opening: pb.WriteRequest.Open,
        lanes: int | None,
        chunk_length: int,
        timeout: float | None,
    ) -> _W:
        _check_counts(lanes=lanes, chunk_length=chunk_length)
        _check_timeout(timeout)
        opening.name = opening.name or f"{socket.gethostname()}-{os.getpid()}"
        connection, relocate = self._live_servers().for_a_writer(timeout)
        writer = kind(
            connection,
            opening,
            lanes=lanes,
            chunk_length=chunk_length,
            timeout=None if timeout == math.inf else timeout,
            load_weights=self._framework.load_weights,
            relocate=relocate,
        )
        self._close_with_client(writer)
        return writer

    def _publish(
        self,
        weights: Mapping[str, Any],
        name: str,
        after_version: int,
        resumes: bool,
        most_unanswered: int = 0,
        is_last: bool = False,
    ) -> int:
        check_name("policy", name or MAIN)
        self._owner.check()
        payload = dump_weights(weights)
        check_size(len(payload))
        with self._lock:
            publisher = self._publishers.get(name)
            if publisher is None or publisher.ended:
                after_version = max(after_version, publisher.answered_version if publisher else 0)
                if publisher:
                    publisher.close()
                publisher = self._live_servers().new_publisher(name, after_version, resumes)
                self._publishers[name] = publisher
        return publisher.publish(payload, most_unanswered, is_last)


def _seat(group: str | None, rank: int | None, world_size: int | None) -> pb.SampleRequest.Seat:
    are_whole = isinstance(rank, Integral) and isinstance(world_size, Integral)
    if not (group and are_whole and 0 <= (rank or 0) < (world_size or 0) < 2**32):
        raise ConfigError("group, rank and world_size go together, with 0 <= rank < world_size")
    check_name("group", group)
    return pb.SampleRequest.Seat(group=group, rank=rank, world_size=world_size)


def _names(noun: str, names: str | Sequence[str]) -> list[str]:
    listed = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    for name in listed:
        check_name(noun, name)
    return listed


def _fields(fields: str | Sequence[str] | None) -> list[str] | None:
    names = None if fields is None else _names("field", fields)
    if names == []:
        raise ConfigError("fields must name at least one field; None means all")
    return names


def _check_timeout(timeout: float | None) -> None:
    if not (timeout is None or (isinstance(timeout, Real) and float(timeout) >= 0)):
        raise ConfigError(f"timeout must be seconds from 0 up, or None, not {timeout!r}")


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and 0 < count < 2**32):
            raise ConfigError(
                f"{name} must be a whole number from 1 up, below 2**32, not {count!r}"
            )
