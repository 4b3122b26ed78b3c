"""A channel to the server, which retries calls until the server has been away for too long."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import grpc

from millpond_core.client.direct import DirectLine, PausingCondition
from millpond_core.client.tls_check import tls_fault
from millpond_core.errors import ConfigError, MillpondError, ServerUnavailableError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.proto.replay_pb2_grpc import ReplayStub
from millpond_core.system import made_token
from millpond_core.system.access import ClientAccess
from millpond_core.system.address import Address
from millpond_core.system.forks import Owner
from millpond_core.system.interrupts import InterruptibleCondition
from millpond_core.system.run_info import RunInfo
from millpond_core.system.shard import Shard
from millpond_core.wire import fast_protobuf
from millpond_core.wire.errors import decode_error
from millpond_core.wire.messages import (
    KEEPALIVE,
    SERVICE,
    response_kind,
    run_to_message,
    status_to_dict,
)

T = TypeVar("T")
log = logging.getLogger("millpond")

_OPTIONS = {
    "grpc.enable_http_proxy": 0,  # The variable http_proxy would redirect even 127.0.0.1.
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 250,
    "grpc.min_reconnect_backoff_ms": 5_000,  # Despite its name, this bounds a single attempt.
    "grpc.dns_min_time_between_resolutions_ms": 1_000,  # A restarted container may have moved.
    **KEEPALIVE,
}
CALL_SECONDS = 30.0
_TLS_CHECK_SECONDS = 1.0
_PROBE_SECONDS = 0.5
_CHANNEL_SECONDS = 2.0  # In an outage, a channel that is this old is replaced.
_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 1.0


@dataclass
class Outage:
    """Since when one caller has been without the server, and how long it pauses next."""

    since: float | None = None
    pause: float = _FIRST_PAUSE


class Connection:
    """One gRPC channel, shared by all the streams of a client.

    A server that restarts may have forgotten the run. So the connection remembers what it has told
    the server and how many seeds are used, and `remind` says both again.

    Attributes:
        direct: If it is set, streams go that way and not over the channel.
    """

    direct: DirectLine | None = None

    def __init__(
        self,
        address: str,
        access: ClientAccess,
        connect_timeout: float | None,
        reconnect_timeout: float,
    ) -> None:
        """With no `connect_timeout`, it does not wait for the server."""
        self.address = Address.parse(address)
        self.owner = Owner()
        self.shares_memory = access.shared_memory
        self._access = access
        self._reconnect_timeout = reconnect_timeout
        self._closed = threading.Event()
        self._loss_logged = False
        self._run_as_told = pb.Run()
        self._seeds_used = 0
        self._channel_lock = threading.Lock()
        self._previous_channel: grpc.Channel | None = None
        self._use_new_channel()
        self.part_of_a_run = ""  # This says so in words, if the server is one of several shards.
        try:
            if connect_timeout is not None:
                self._wait_for_server(connect_timeout)
        except BaseException:
            self.close()
            raise

    @property
    def stub(self) -> Any:
        """The service's methods. Do not keep them, since an outage replaces the channel."""
        self._check_open()
        return self._stub

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """What a call must carry. Ask for each, since a server that restarts makes a new token."""
        token = self._access.token or made_token.read(self.address)
        return (("authorization", f"Bearer {token}"),) if token else ()

    @property
    def no_answer_reason(self) -> str:
        """The reason to give when `probe` has had no answer."""
        return f"the replay server at {self.address} does not answer"

    def close(self) -> None:
        if self.owner.is_elsewhere:
            return
        with self._channel_lock:
            self._closed.set()
            for channel in filter(None, (self._channel, self._previous_channel)):
                channel.close()

    def bidirectional(self, name: str) -> Any:
        """Returns a method that streams both ways, with `fast_protobuf` as its serialiser."""
        self._check_open()
        return self._channel.stream_stream(
            f"/{SERVICE.full_name}/{name}",
            fast_protobuf.serialize,
            partial(fast_protobuf.parse, response_kind(name)),
        )

    def new_condition(self) -> InterruptibleCondition:
        """Returns a condition on which to wait for what this server's streams bring."""
        return PausingCondition(self.direct) if self.direct else InterruptibleCondition()

    def probe(self) -> dict[str, Any] | None:
        """Returns a brief status, or None if the server does not give one at once."""
        try:
            status = self._call("GetStatus", pb.GetStatusRequest(brief=True), _PROBE_SECONDS)
        except grpc.RpcError:
            return None
        return status_to_dict(status)

    # The calls whose results are remembered

    def status(self, brief: bool = False, retry: bool = True) -> dict[str, Any]:
        """Fetches the server's status. A `brief` one lacks the fleet and the recent rates."""
        call = partial(self.totals, brief)
        try:
            return self.retrying(call) if retry else call()
        except grpc.RpcError as error:
            raise self.translate(error) from None

    def update_run(self, change: RunInfo) -> None:
        """Tells the server the parts of the run that `change` has."""
        message = run_to_message(change)
        self.retrying(partial(self._call, "UpdateRun", message))
        self.remember(change)

    def reserve_seeds(self, count: int, at_least: int = 0) -> int:
        """Returns the first of `count` numbers, none below `at_least`, that no one else gets."""
        return self.retrying(partial(self.reserve_seeds_once, count, at_least))

    def remember(self, change: RunInfo | None = None, seeds_used: int = 0) -> None:
        """Adds to what `remind` says."""
        if change:
            self._run_as_told.MergeFrom(run_to_message(change))
        self._seeds_used = max(self._seeds_used, seeds_used)

    # These are tried once, and raise gRPC's own errors.

    def totals(
        self, brief: bool = True, with_episodes: bool = False, timeout: float = CALL_SECONDS
    ) -> dict[str, Any]:
        request = pb.GetStatusRequest(brief=brief, with_episodes=with_episodes)
        status = self._call("GetStatus", request, timeout)
        self.remember(seeds_used=status.reserved_seeds)
        return status_to_dict(status)

    def take_ticket(self, timeout: float) -> int:
        request = pb.GetStatusRequest(brief=True, take_ticket=True)
        return int(self._call("GetStatus", request, timeout).ticket)

    def reserve_seeds_once(self, count: int, at_least: int = 0) -> int:
        request = pb.ReserveSeedsRequest(count=count, at_least=max(at_least, self._seeds_used))
        first: int = self._call("ReserveSeeds", request).first
        self._seeds_used = first + count
        return first

    def remind(self) -> None:
        """Tells the server, which may be a new one, what this client knows of the run."""
        if self._run_as_told.ByteSize():
            self._call("UpdateRun", self._run_as_told)
        if self._seeds_used:
            self._call("ReserveSeeds", pb.ReserveSeedsRequest(at_least=self._seeds_used))

    # Retrying

    def on_every(self, call: "Callable[[Connection], T]") -> list[T]:
        """Returns each server's answer to a call, which here is one. `ShardSet` has this too."""
        return [self.retrying(partial(call, self))]

    def retrying(self, attempt: Callable[[], T], outage: Outage | None = None) -> T:
        """Calls `attempt` until it succeeds, or fails in a way that `back_off` raises."""
        outage = outage or Outage()
        while True:
            try:
                result = attempt()
            except grpc.RpcError as error:
                self.back_off(outage, error)
            else:
                self.end_outage(outage)
                return result

    def back_off(
        self, outage: Outage, error: grpc.RpcError, stop: threading.Event | None = None
    ) -> None:
        """Pauses before the next attempt, or raises the error if there is to be none.

        There is none after a refusal, once `reconnect_timeout` has passed, or once `stop` is set.
        """
        self._check_open()
        failure = self.translate(error)
        stop = stop or self._closed
        timeout = self._reconnect_timeout
        if not isinstance(failure, ServerUnavailableError) or stop.is_set() or not timeout:
            raise failure from None
        now = time.monotonic()
        outage.since = outage.since or now
        left = outage.since + timeout - now
        if left <= 0:
            raise ServerUnavailableError(
                f"gave up after {timeout:g} s (--reconnect-timeout): {failure}"
            ) from None
        if not self._loss_logged:
            self._loss_logged = True
            limit = f" for up to {timeout:g} s" if timeout < math.inf else ""
            log.warning("%s; trying again%s", failure, limit)
        # The pause is jittered, so that a fleet does not come back all at once.
        is_stopping = stop.wait(min(outage.pause * random.uniform(0.5, 1), left))
        self._check_open()
        if is_stopping:
            raise failure from None
        outage.pause = min(2 * outage.pause, _LONGEST_PAUSE)
        if outage.pause == _LONGEST_PAUSE:
            self.replace_old_channel(error)

    def end_outage(self, outage: Outage) -> None:
        """Notes that the server has answered."""
        if outage.since is None:
            return
        if self._loss_logged:
            log.warning("reached the replay server again")
        self._loss_logged = False
        outage.since = None
        outage.pause = _FIRST_PAUSE

    def translate(self, error: grpc.RpcError) -> MillpondError:
        """Returns the error to raise for a failed call."""
        if error.code() == grpc.StatusCode.UNAUTHENTICATED and not self._is_token_refused():
            return ServerUnavailableError(f"the replay server at {self.address} has restarted")
        return decode_error(error, str(self.address))

    def _is_token_refused(self) -> bool:
        """Tries again, since a refused call may have left just before its server made the token."""
        try:
            self._call("GetStatus", pb.GetStatusRequest(brief=True))
        except grpc.RpcError as error:
            return error.code() == grpc.StatusCode.UNAUTHENTICATED
        return False

    def _check_open(self) -> None:
        self.owner.check()
        if self._closed.is_set():
            raise MillpondError("this client is closed")

    def _call(self, method: str, request: object, timeout: float = CALL_SECONDS) -> Any:
        return getattr(self.stub, method)(request, metadata=self.metadata, timeout=timeout)

    def replace_old_channel(self, error: grpc.RpcError) -> None:
        """Makes gRPC look the server's name up again.

        A channel whose lookups fail waits ever longer between them, up to two minutes, and no
        option changes that. In Kubernetes, the server's name vanishes while its pod restarts.
        """
        with self._channel_lock:
            is_old = time.monotonic() - self._channel_made_at >= _CHANNEL_SECONDS
            if not is_old or error.code() != grpc.StatusCode.UNAVAILABLE or self._closed.is_set():
                return
            # Another thread may be about to call on this channel, so it is closed only next time.
            if self._previous_channel:
                self._previous_channel.close()
            self._previous_channel = self._channel
            self._use_new_channel()

    def _use_new_channel(self) -> None:
        self._channel = _open_channel(self.address, self._access)
        self._channel_made_at = time.monotonic()
        self._stub = ReplayStub(self._channel)

    def _wait_for_server(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        fault = None
        next_tls_check = 0.0
        while True:
            try:
                timeout = max(deadline - time.monotonic(), 1.0)
                shard = self._call("GetStatus", pb.GetStatusRequest(brief=True), timeout).shard
                if shard not in ("", str(Shard())):
                    self.part_of_a_run = (
                        f"the server at {self.address} is only shard {shard} of its run: give "
                        "every shard's address, in order and with commas, to use them all"
                    )
                    log.warning("%s", self.part_of_a_run)
                return
            except grpc.RpcError as error:
                failure = self.translate(error)
                if not isinstance(failure, ServerUnavailableError):
                    raise failure from None
                now = time.monotonic()
                if now >= min(next_tls_check, deadline):
                    next_tls_check = now + _TLS_CHECK_SECONDS
                    earlier_fault = fault
                    fault = tls_fault(self.address, self._access)
                    # A fault must be seen twice: the server may have come up since gRPC tried.
                    if fault and (fault == earlier_fault or now >= deadline):
                        raise ConfigError(f"the server at {self.address} {fault}") from None
                if now >= deadline:
                    raise ServerUnavailableError(
                        f"no replay server answered at {self.address} "
                        f"within {seconds:g} s: {error.details()}"
                    ) from None
                self.replace_old_channel(error)
            time.sleep(0.05)


def check_timeouts(connect_timeout: float, reconnect_timeout: float) -> None:
    for name, seconds in (("connect", connect_timeout), ("reconnect", reconnect_timeout)):
        if not (isinstance(seconds, Real) and float(seconds) >= 0):
            raise ConfigError(f"{name}_timeout must be seconds from 0 up, not {seconds!r}")


def _open_channel(address: Address, access: ClientAccess) -> grpc.Channel:
    options: list[tuple[str, int | str]] = list(_OPTIONS.items())
    if (trusted := access.trusted()) is None:
        return grpc.insecure_channel(str(address), options)
    if access.tls_name:
        options.append(("grpc.ssl_target_name_override", access.tls_name))
    return grpc.secure_channel(str(address), grpc.ssl_channel_credentials(trusted), options)
