"""What the gRPC methods share: the two directions of a call, and how one is refused."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeAlias

import grpc

from millpond_core.errors import MillpondError, ServerUnavailableError
from millpond_core.parsing import BUNDLED, Received, parsed
from millpond_core.pieces import serialized
from millpond_core.proto import replay_pb2 as pb
from millpond_core.wire import MOST_BUNDLED, SERVER_FAULT
from millpond_replay.peers import Outbox
from millpond_replay.sessions import on_failure

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Requests: TypeAlias = AsyncIterator[list[Received]]


def handler_of(service: object) -> Any:
    """As the generated code makes, except that an answer may be `Parts`, and that requests which
    may be bundles come as `parsed` gives them.
    """
    described, methods = pb.DESCRIPTOR.services_by_name["Replay"], {}
    for method in described.methods:
        streams = method.client_streaming, method.server_streaming
        kind = "_".join("stream" if each else "unary" for each in streams)
        request = getattr(pb, method.input_type.name)
        methods[method.name] = getattr(grpc, f"{kind}_rpc_method_handler")(
            getattr(service, method.name),
            partial(parsed, request) if request in BUNDLED else request.FromString,
            serialized,
        )
    return grpc.method_handlers_generic_handler(described.full_name, methods)


async def first_of(requests: Requests) -> Any:
    async for (message, _), *more in requests:
        if message.HasField("open") and not more:
            return message
        break
    raise MillpondError('the first message of a stream must be "open"')


def checked(bundle: list[Received]) -> list[Received]:
    if len(bundle) > MOST_BUNDLED:
        raise MillpondError(f"a bundle has up to {MOST_BUNDLED} messages")
    return bundle


async def converse(
    context: Context,
    outbox: Outbox,
    read: Callable[[], Awaitable[None]],
    end: Callable[[Exception | None], None],
) -> None:
    """Reads in a task of its own, and writes from this one: concurrent writes fail."""

    async def read_to_the_end() -> None:
        with on_failure(end), suppress(grpc.aio.AbortError):
            await read()

    reader = asyncio.create_task(read_to_the_end())
    try:
        while (item := await outbox.queue.get()) is not None:
            if isinstance(item, Exception):
                await abort(context, item)
            for message in item:
                await context.write(message)
    except (asyncio.InvalidStateError, grpc.aio.InternalError):
        pass  # the client has gone
    finally:
        reader.cancel()
        end(None)


async def abort(context: Context, error: Exception) -> NoReturn:
    # Details travel as a header, and gRPC drops headers of more than a few kilobytes.
    if isinstance(error, ServerUnavailableError):
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
    if isinstance(error, MillpondError):
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:2000])
    await context.abort(grpc.StatusCode.INTERNAL, f"{SERVER_FAULT}: {error!r}"[:2000])
