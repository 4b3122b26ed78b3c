"""A channel to the server, and the calls on it that carry no tensors."""

import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import grpc

from millpond_core.access import ClientAccess
from millpond_core.address import Address
from millpond_core.client.handshake import tls_fault
from millpond_core.errors import ConfigError, MillpondError, ServerUnavailableError
from millpond_core.parsing import parsed
from millpond_core.proto import replay_pb2 as pb
from millpond_core.proto.replay_pb2_grpc import ReplayStub
from millpond_core.status import status_to_dict
from millpond_core.wire import KEEPALIVE, SERVER_FAULT

T = TypeVar("T")
log = logging.getLogger("millpond")

_OPTIONS = {
    "grpc.enable_http_proxy": 0,  # http_proxy would redirect even 127.0.0.1
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 250,
    "grpc.min_reconnect_backoff_ms": 5_000,  # in fact, how long one attempt may take
    "grpc.dns_min_time_between_resolutions_ms": 1_000,  # a restarted container may have moved
    **KEEPALIVE,
}
_CALL_SECONDS = 30.0
_TLS_CHECK_SECONDS = 1.0
_FINAL = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNIMPLEMENTED,
    grpc.StatusCode.PERMISSION_DENIED,
)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


@dataclass
class Outage:
    """One caller's time without the server."""

    since: float | None = None
    pause: float = _FIRST_PAUSE


class Connection:
    """Its calls are made again until `reconnect_timeout` has passed without an answer."""

    def __init__(
        self,
        address: str,
        access: ClientAccess,
        connect_timeout: float,
        reconnect_timeout: float = 0.0,
    ) -> None:
        for name, seconds in (("connect", connect_timeout), ("reconnect", reconnect_timeout)):
            if not (isinstance(seconds, Real) and float(seconds) >= 0):
                raise ConfigError(f"{name}_timeout must be seconds from 0 up, not {seconds!r}")
        self.address = Address.parse(address)
        self.metadata = (("authorization", f"Bearer {access.token}"),) if access.token else ()
        self._access, self._channel = access, _open_channel(self.address, access)
        self._patience, self._closed, self._lost = reconnect_timeout, threading.Event(), False
        self._told, self._seeds_used = pb.Run(), 0
        self.stub = ReplayStub(self._channel)
        try:
            self._wait_for_server(connect_timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def streaming(self, name: str) -> Any:
        """A method that streams both ways, for requests as `Parts` and answers as `parsed`."""
        method = pb.DESCRIPTOR.services_by_name["Replay"].methods_by_name[name]
        path = method.full_name.rpartition(".")[0]
        answer = partial(parsed, getattr(pb, method.output_type.name))
        return self._channel.stream_stream(f"/{path}/{name}", b"".join, answer)

    def status(self, brief: bool = False, retry: bool = True) -> dict[str, Any]:
        request = pb.GetStatusRequest(brief=brief)
        status = self.retrying(lambda: self._call(self.stub.GetStatus, request), retry)
        self._seeds_used = max(self._seeds_used, status.reserved_seeds)
        return status_to_dict(status)

    def update_run(self, change: pb.Run) -> None:
        self.retrying(lambda: self._update_run(change))
        self._told.MergeFrom(change)

    def reserve_seeds(self, count: int, at_least: int = 0) -> int:
        request = pb.ReserveSeedsRequest(count=count, at_least=max(at_least, self._seeds_used))
        first: int = self.retrying(lambda: self._call(self.stub.ReserveSeeds, request)).first
        self._seeds_used = first + count
        return first

    def take_snapshot(self) -> str:
        request, call = pb.TakeSnapshotRequest(), self.stub.TakeSnapshot
        return str(self.retrying(lambda: call(request, metadata=self.metadata)).path)

    def wait_for_run(self, wanted: Callable[[pb.Run], object]) -> pb.Run | None:
        """The run once `wanted` holds of it, or None if it is finished."""
        outage = Outage()

        def watch() -> pb.Run | None:
            self.remind()
            call = self.stub.WatchRun(pb.WatchRunRequest(), metadata=self.metadata)
            run: pb.Run
            try:
                for run in call:
                    self.note_answer(outage)
                    if run.finished or wanted(run):
                        return None if run.finished else run
            finally:
                call.cancel()
            raise ServerUnavailableError(f"the replay server at {self.address} ended a call")

        return self.retrying(watch, outage=outage)

    def remind(self) -> None:
        """Tells the server, which may be a new one, what this client knows of the run."""
        if self._told.ByteSize():
            self._update_run(self._told)
        if self._seeds_used:
            self._call(self.stub.ReserveSeeds, pb.ReserveSeedsRequest(at_least=self._seeds_used))

    def retrying(
        self, attempt: Callable[[], T], retry: bool = True, outage: Outage | None = None
    ) -> T:
        outage = outage or Outage()
        while True:
            try:
                result = attempt()
            except grpc.RpcError as error:
                if not retry:
                    raise self.translate(error) from None
                self.back_off(outage, error)
            else:
                self.note_answer(outage)
                return result

    def back_off(
        self, outage: Outage, error: grpc.RpcError, stop: threading.Event | None = None
    ) -> None:
        """Waits before the next attempt, or raises the error if there is to be none."""
        failure, now, stop = self.translate(error), time.monotonic(), stop or self._closed
        if not isinstance(failure, ServerUnavailableError) or stop.is_set() or not self._patience:
            raise failure from None
        outage.since = outage.since or now
        if (left := outage.since + self._patience - now) <= 0:
            raise ServerUnavailableError(
                f"gave up after {self._patience:g} s (--reconnect-timeout): {failure}"
            ) from None
        if not self._lost:
            self._lost = True
            log.warning("%s; trying again for up to %g s", failure, self._patience)
        # Scattered, so that a fleet does not come back all at once.
        if stop.wait(min(outage.pause * random.uniform(0.5, 1), left)) or self._closed.is_set():
            raise failure from None
        outage.pause = min(2 * outage.pause, _LONGEST_PAUSE)

    def note_answer(self, outage: Outage) -> None:
        if outage.since is not None:
            if self._lost:
                log.warning("reached the replay server again")
            self._lost, outage.since, outage.pause = False, None, _FIRST_PAUSE

    def translate(self, error: grpc.RpcError) -> MillpondError:
        code = error.code()
        if code == grpc.StatusCode.UNAUTHENTICATED:
            return ConfigError(error.details())
        # A connection that is cut can also end a call as INTERNAL or UNKNOWN.
        if code in _FINAL or (error.details() or "").startswith(SERVER_FAULT):
            return MillpondError(error.details())
        return ServerUnavailableError(
            f"lost the replay server at {self.address}: {error.details()}"
        )

    def _update_run(self, change: pb.Run) -> None:
        try:
            self._call(self.stub.UpdateRun, change)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise ConfigError(error.details()) from None
            raise

    def _call(self, method: Any, request: object) -> Any:
        return method(request, metadata=self.metadata, timeout=_CALL_SECONDS)

    def _wait_for_server(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        fault, check_at = None, 0.0
        while True:
            try:
                self.stub.GetStatus(
                    pb.GetStatusRequest(brief=True),
                    metadata=self.metadata,
                    timeout=max(deadline - time.monotonic(), 1.0),
                )
                return
            except grpc.RpcError as error:
                failure = self.translate(error)
                if not isinstance(failure, ServerUnavailableError):
                    raise failure from None
                if (now := time.monotonic()) >= min(check_at, deadline):
                    # Seen once, it might be of a server that came up after gRPC's last try.
                    earlier, fault = fault, tls_fault(self.address, self._access)
                    check_at = now + _TLS_CHECK_SECONDS
                    if fault and (fault == earlier or now >= deadline):
                        raise ConfigError(f"the server at {self.address} {fault}") from None
                if now >= deadline:
                    raise ServerUnavailableError(
                        f"no replay server answered at {self.address} "
                        f"within {seconds:g} s: {error.details()}"
                    ) from None
            time.sleep(0.05)


def _open_channel(address: Address, access: ClientAccess) -> grpc.Channel:
    options: list[tuple[str, int | str]] = list(_OPTIONS.items())
    if (trusted := access.trusted()) is None:
        return grpc.insecure_channel(str(address), options)
    if access.tls_name:
        options.append(("grpc.ssl_target_name_override", access.tls_name))
    return grpc.secure_channel(str(address), grpc.ssl_channel_credentials(trusted), options)
