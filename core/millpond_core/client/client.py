"""The client: writers, samplers and policies over one connection."""

import os
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import grpc
import torch

from millpond_core import codec
from millpond_core.access import ClientAccess
from millpond_core.address import DEFAULT_ADDRESS
from millpond_core.arrays import resolve_device
from millpond_core.batch import Batch
from millpond_core.client.connection import Connection, Outage
from millpond_core.client.publisher import Publisher
from millpond_core.client.sampler import Sampler
from millpond_core.client.writer import PolicyVersion, Writer
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.limits import check_size
from millpond_core.pieces import Joiner
from millpond_core.proto import replay_pb2 as pb
from millpond_core.settings import MAIN
from millpond_core.weights import dump_weights, load_weights


class Client:
    """A connection to a replay server, which it waits `connect_timeout` seconds for.

    If it loses the server it reconnects and goes on, for up to `reconnect_timeout` seconds.

    `tls_ca` turns TLS on: it is a PEM file of the certificates to trust. The server's must be for
    the host in `address`, or else for `tls_name`.

    Threads may share a client, each with its own writers and samplers. Processes may not: start
    them by "spawn", because a child forked beside a live connection hangs.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        token: str | None = None,
        tls_ca: str | Path | None = None,
        tls_name: str | None = None,
        connect_timeout: float = 30.0,
        reconnect_timeout: float = 60.0,
    ) -> None:
        self._connection = Connection(
            address, ClientAccess(token, tls_ca, tls_name), connect_timeout, reconnect_timeout
        )
        self._streams: list[Writer | Sampler] = []
        self._publishers: dict[str, Publisher] = {}
        self._versions: dict[str, int] = {}  # the newest that it knows to have been given out
        self._env_failures = 0
        self._lock = threading.Lock()
        self._closed = False

    def writer(
        self,
        tables: str | Sequence[str],
        *,
        lanes: int | None = None,
        chunk_length: int = 32,
        policy: str = MAIN,
        timeout: float | None = None,
        name: str | None = None,
    ) -> Writer:
        """Opens a writer. `lanes` sizes its credit; it is otherwise learnt from the first chunk.

        `timeout` bounds each wait for room or credit. `name` labels it in the server's status and
        metrics, and is by default this host's name and process id.
        """
        _check_counts(lanes=lanes, chunk_length=chunk_length)
        writer = Writer(
            self._open_connection(),
            _names(tables),
            name=name or f"{socket.gethostname()}-{os.getpid()}",
            policy=policy,
            lanes=lanes,
            chunk_length=chunk_length,
            timeout=timeout,
            env_failures=self._env_failures,
        )
        self._keep(writer)
        return writer

    def sample(
        self,
        table: str,
        size: int | None = None,
        *,
        length: int | None = None,
        fields: str | Sequence[str] | None = None,
        shares: Mapping[str, float] | None = None,
        beta: float | None = None,
        device: str | torch.device = "cpu",
        prefetch: int = 2,
        timeout: float | None = None,
    ) -> Sampler:
        """Opens a stream of batches of exactly `size` steps, or with None, of all there are.

        With `length` they are padded time-major sequences. From a window table `size` counts
        windows, and `shares` and `beta` replace the table's. `prefetch` batches are sent ahead
        of need. `timeout` bounds each `next`.
        """
        _check_counts(size=size, length=length, prefetch=prefetch)
        opening = pb.SampleRequest.Open(
            table=table, size=size, length=length, fields=_fields(fields), prefetch=prefetch
        )
        try:
            if beta is not None:
                opening.beta = beta
            if shares is not None:
                opening.shares.CopyFrom(pb.SampleRequest.Shares(by_source=shares))
        except (TypeError, ValueError):
            raise ConfigError("beta is a number, and shares maps sources to numbers") from None
        sampler = Sampler(self._open_connection(), opening, resolve_device(device), timeout)
        self._keep(sampler)
        return sampler

    def top_priorities(
        self, table: str, count: int, *, fields: str | Sequence[str] | None = None
    ) -> Batch:
        """A window table's windows of highest priority, highest first. It changes nothing."""
        _check_counts(count=count)
        connection = self._open_connection()
        request = pb.TopPrioritiesRequest(table=table, count=count, fields=_fields(fields))

        def ask() -> Batch:
            call = connection.stub.TopPriorities(request, metadata=connection.metadata)
            joiner: Joiner[pb.SampleResponse] = Joiner()
            ((head, payload),) = filter(None, map(joiner.feed, call))
            return codec.decode_batch(head.batch.envelope, payload).nested(torch.device("cpu"))

        return connection.retrying(ask)

    def publish(self, weights: Mapping[str, torch.Tensor], *, name: str = MAIN) -> int:
        """Makes a state dict the newest version of a policy, and returns that version."""
        payload = dump_weights(weights)
        check_size(len(payload))
        with self._lock:
            if name not in self._publishers or self._publishers[name].stream.ended:
                self._publishers[name] = Publisher(self._open_connection(), name)
            self._versions[name] = self._publishers[name].publish(
                payload, self._versions.get(name, 0)
            )
            return self._versions[name]

    def watch(self, name: str = MAIN) -> Iterator[PolicyVersion]:
        """The newest version of a policy, then each newer one, until the run finishes."""
        connection = self._open_connection()
        request, outage = pb.WatchPolicyRequest(name=name), Outage()
        while True:
            call = connection.stub.WatchPolicy(request, metadata=connection.metadata)
            joiner: Joiner[pb.WatchPolicyResponse] = Joiner()
            try:
                for head, payload in filter(None, map(joiner.feed, call)):
                    connection.note_answer(outage)
                    request = pb.WatchPolicyRequest(name=name, after_version=head.version)
                    yield PolicyVersion(head.version, load_weights(payload.tobytes()))
                return
            except grpc.RpcError as error:
                connection.back_off(outage, error)
                # A server with no newer policy sends nothing to show that it is back.
                connection.status(brief=True)
                connection.note_answer(outage)
            finally:
                call.cancel()

    def snapshot(self) -> str:
        """Has the server take a snapshot, and returns its path there once it is whole."""
        return self._open_connection().take_snapshot()

    def finish(self) -> None:
        """Marks the run finished: `next_policy` gives None, and samplers end when they run dry."""
        self._open_connection().update_run(pb.Run(finished=True))

    def status(self) -> dict[str, Any]:
        """The same data as `millpond status --json`."""
        return self._open_connection().status()

    def close(self) -> None:
        """Closes every writer and sampler that is still open, then the connection."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._closed = True
        stack = ExitStack()
        stack.callback(self._connection.close)
        for publisher in self._publishers.values():
            stack.callback(publisher.stream.close, 5.0)
        for stream in self._streams:
            stack.push(stream)
        stack.__exit__(kind, error, traceback)

    def _open_connection(self) -> Connection:
        if self._closed:
            raise MillpondError("this client is closed")
        return self._connection

    def _keep(self, stream: Writer | Sampler) -> None:
        with self._lock:
            self._streams = [*(each for each in self._streams if not each._closed), stream]


def _names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _fields(fields: str | Sequence[str] | None) -> list[str] | None:
    names = None if fields is None else _names(fields)
    if names == []:
        raise ConfigError("fields must name at least one field; None means all")
    return names


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and 0 < count < 2**32):
            raise ConfigError(f"{name} must be a whole number from 1 up, not {count!r}")
