"""A channel to the server, and the calls on it that carry no tensors."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from millpond_core.access import ClientAccess
from millpond_core.address import Address
from millpond_core.client.handshake import tls_fault
from millpond_core.errors import ConfigError, MillpondError, ServerUnavailableError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.proto.replay_pb2_grpc import ReplayStub
from millpond_core.status import status_to_dict

_OPTIONS = {
    "grpc.enable_http_proxy": 0,  # http_proxy would redirect even 127.0.0.1
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 250,
    # A silent server is noticed in seconds only with all three.
    "grpc.keepalive_time_ms": 5_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.ping_timeout_ms": 10_000,
}
_CALL_SECONDS = 30.0
_TLS_CHECK_SECONDS = 1.0


class Connection:
    def __init__(self, address: str, access: ClientAccess, connect_timeout: float) -> None:
        self.address = Address.parse(address)
        self.metadata = (("authorization", f"Bearer {access.token}"),) if access.token else ()
        self._access, self._channel = access, _open_channel(self.address, access)
        self.stub = ReplayStub(self._channel)
        try:
            self._wait_for_server(connect_timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._channel.close()

    def status(self, brief: bool = False) -> dict[str, Any]:
        return status_to_dict(self._call(self.stub.GetStatus, pb.GetStatusRequest(brief=brief)))

    def update_run(self, change: pb.Run) -> None:
        try:
            self._call(self.stub.UpdateRun, change)
        except ServerUnavailableError:
            raise
        except MillpondError as refusal:
            raise ConfigError(str(refusal)) from None

    def reserve_seeds(self, count: int) -> int:
        return int(self._call(self.stub.ReserveSeeds, pb.ReserveSeedsRequest(count=count)).first)

    def wait_for_run(self, wanted: Callable[[pb.Run], object]) -> pb.Run | None:
        """The run once `wanted` holds of it, or None if it is finished."""
        call = self.stub.WatchRun(pb.WatchRunRequest(), metadata=self.metadata)
        try:
            with self.translating():
                run: pb.Run = next(run for run in call if run.finished or wanted(run))
        finally:
            call.cancel()
        return None if run.finished else run

    def translate(self, error: grpc.RpcError) -> MillpondError:
        if error.code() in (
            grpc.StatusCode.UNAVAILABLE,
            grpc.StatusCode.CANCELLED,
            grpc.StatusCode.DEADLINE_EXCEEDED,
        ):
            return ServerUnavailableError(
                f"lost the replay server at {self.address}: {error.details()}"
            )
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            return ConfigError(error.details())
        return MillpondError(error.details())

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self.translate(error) from None

    def _call(self, method: Any, request: object) -> Any:
        with self.translating():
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
