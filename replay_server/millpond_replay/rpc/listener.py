"""Starts and stops a gRPC server, on an event loop that has a background thread."""

import asyncio
import functools
import threading
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from millpond_core.errors import ConfigError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system import made_token
from millpond_core.system.access import ServerAccess
from millpond_core.system.address import Address
from millpond_core.system.scheduling import schedule_as_batch_work
from millpond_core.wire import fast_protobuf
from millpond_core.wire.messages import KEEPALIVE, SERVICE
from millpond_replay.rpc.auth import RequireToken
from millpond_replay.rpc.service import Service

T = TypeVar("T")

_OPTIONS = {
    "grpc.so_reuseport": 0,  # Otherwise a second server would silently share the port.
    **KEEPALIVE,
    "grpc.http2.min_ping_interval_without_data_ms": 1_000,  # This lets clients ping.
}

# A client that has just closed needs a moment to drop its connection. If the server cut that
# connection first, gRPC would print a line about it on the client's stderr.
_GRACE_SECONDS = 0.05


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop that all servers of a process share, as grpc.aio has one poller for all."""
    loop = uvloop.new_event_loop()
    loop.call_soon(schedule_as_batch_work)
    threading.Thread(target=loop.run_forever, name="millpond-grpc", daemon=True).start()
    return loop


@contextmanager
def listening(address: Address, access: ServerAccess, service: Service | None) -> Iterator[str]:
    """Serves gRPC's health checks, and `service` if there is one. Yields the address bound."""
    with ExitStack() as after_the_stop:
        server, health_checks, bound = _run(_start(address, access, service, after_the_stop))
        try:
            yield str(bound)
        finally:
            _run(_stop(server, health_checks))


async def _start(
    address: Address, access: ServerAccess, service: Service | None, after_the_stop: ExitStack
) -> tuple[grpc.aio.Server, Any, Address]:
    address.check_free()
    guard = RequireToken() if service and (access.token or not access.insecure) else None
    server = grpc.aio.server(options=list(_OPTIONS.items()), interceptors=[guard] if guard else [])
    health_checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_checks, server)
    if service:
        server.add_generic_rpc_handlers([_handler(service)])
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
    try:
        if pair := access.key_and_chain():
            port = server.add_secure_port(str(address), grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(str(address))
    except RuntimeError:
        raise ConfigError(f"cannot listen on {address}") from None
    bound = Address(address.host, port)
    if guard:
        guard.token = access.token or after_the_stop.enter_context(made_token.making(bound))
    await health_checks.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
    await server.start()
    return server, health_checks, bound


async def _stop(server: grpc.aio.Server, health_checks: Any) -> None:
    await health_checks.enter_graceful_shutdown()
    await server.stop(grace=_GRACE_SECONDS)
    await asyncio.sleep(0)  # The cancelled calls can now tell the table thread that they are over.


def _handler(service: Service) -> Any:
    """Does what the generated code does to register a service, but with `fast_protobuf`."""
    handlers = {}
    for method in SERVICE.methods:
        takes = "stream" if method.client_streaming else "unary"
        gives = "stream" if method.server_streaming else "unary"
        request = getattr(pb, method.input_type.name)
        parse = request.FromString
        if request in fast_protobuf.BUNDLING_KINDS:
            parse = functools.partial(fast_protobuf.parse, request)
        handlers[method.name] = getattr(grpc, f"{takes}_{gives}_rpc_method_handler")(
            getattr(service, method.name), parse, fast_protobuf.serialize
        )
    return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop()).result()
