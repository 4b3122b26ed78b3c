"""A call's two directions: requests go to the table thread, and its answers come back."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import dropwhile
from typing import Any, NoReturn, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from millpond_core.errors import MillpondError, ServerUnavailableError
from millpond_core.wire import codec, fast_protobuf, transport
from millpond_core.wire.card_channel import CardChannel
from millpond_core.wire.errors import encode_error
from millpond_core.wire.fast_protobuf import Parts, Received
from millpond_core.wire.messages import MAX_BUNDLED
from millpond_core.wire.shared_memory import FIRST_PAUSE, LONGEST_PAUSE, Link, LinkClosedError
from millpond_replay.flow.sessions import on_failure
from millpond_replay.rpc.budget import Account

T = TypeVar("T")
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Requests: TypeAlias = AsyncIterator[list[Received]]

STALL_SECONDS = 60.0
"""A call is ended, and its bytes are given back, once a piece of a payload takes this long."""

_MOST_UNWRITTEN = 4 * MAX_BUNDLED


class LoopOutbox:
    """Carries a call's messages from the table thread to the event loop, which writes them.

    The table thread calls the methods of `Outbox`, which put things on the loop. But if the call
    has a `link`, and nothing is waiting to go before it, a message goes straight there. The
    `account` is for a sampler's batches, a writer's chunks or a publisher's policies.

    Attributes:
        on_progress: Is called on the event loop each time that it has written something.
    """

    def __init__(self, account: Account, link: Link | None = None) -> None:
        self.shares_memory = link is not None
        self.card_channel = CardChannel(link) if link else None
        self.on_progress: Callable[[], None] = lambda: None
        self._account = account
        self._link = link
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Iterable[Parts] | Exception | None] = asyncio.Queue()
        self._items_put = 0  # Only the table thread changes this, and only the loop the next.
        self._items_written = 0

    @property
    def is_backed_up(self) -> bool:
        """Whether the client has left so many answers unread that it should get no more."""
        return self._items_put - self._items_written > _MOST_UNWRITTEN

    def send(self, message: Message, payload: transport.Staged | None = None) -> None:
        if payload is None:
            messages: list[Parts] = [[message.SerializeToString()]]
        else:
            messages = list(transport.frame(message, payload))
        if unsent := self._send_at_once(messages):
            self._put(unsent)

    def has_room(self, most_batches: int) -> bool:
        return self._account.has_room(most_batches)

    def send_batch(self, message: Message, payload: codec.Payload) -> None:
        unsent = self._send_at_once(list(transport.frame(message, payload)))
        copies = deque(map(fast_protobuf.serialize, unsent))

        def write_and_refund() -> Iterator[Parts]:
            while copies:
                yield [copies.popleft()]
            self._account.refund()  # This runs once `write_to` has written the last piece.

        if copies:
            self._account.charge(len(payload))
            self._put(write_and_refund())

    def answer(self, message: Message, payloads: int) -> None:
        def write_and_count() -> Iterator[Parts]:
            yield serialized
            self._account.refund(payloads)

        serialized: Parts = [message.SerializeToString()]
        if self._send_at_once([serialized]):
            self._put(write_and_count())
        else:
            self._account.refund(payloads)

    def end(self, error: Exception | None) -> None:
        self._put(error)

    async def write_to(self, context: Context) -> None:
        """Writes the messages to the call, until it is ended.

        Raises:
            TimeoutError: The client has stalled.
        """
        write = partial(_write_to_link, self._link) if self._link else context.write
        while (item := await self._queue.get()) is not None:
            if isinstance(item, Exception):
                await abort(context, item)
            for message in item:
                async with asyncio.timeout(STALL_SECONDS):
                    await write(message)
            self._items_written += 1
            self.on_progress()

    def discard(self) -> None:
        """Lets go of all that was not written."""
        self._account.close()
        self._queue = asyncio.Queue()

    def _send_at_once(self, messages: list[Parts]) -> list[Parts]:
        """Sends as many as can go from this thread, and returns the others."""
        if self._link is None or self._items_written < self._items_put:
            return messages
        try:
            return list(dropwhile(self._link.try_send, messages))
        except LinkClosedError:
            return []  # The loop is about to end the call.

    def _put(self, item: Iterable[Parts] | Exception | None) -> None:
        self._items_put += 1
        self._loop.call_soon_threadsafe(self._queue.put_nowait, item)


async def opening_of(requests: Requests) -> list[Received]:
    """Returns a call's first bundle, which must be an `open` on its own."""
    first: list[Received] = await anext(requests, [])
    if len(first) != 1 or not first[0][0].HasField("open"):
        raise MillpondError('the first message of a stream must be "open"')
    return first


async def unless_stalled(
    requests: AsyncIterator[T], assembler: transport.Assembler
) -> AsyncIterator[T]:
    """Yields the requests, and ends the call if they stop in the middle of a payload."""
    while True:
        try:
            async with asyncio.timeout(STALL_SECONDS if assembler.is_midway else None):
                request = await anext(requests)
        except StopAsyncIteration:
            return
        except TimeoutError:
            raise stalled() from None
        yield request


async def converse(
    context: Context,
    outbox: LoopOutbox,
    read: Callable[[], Awaitable[None]],
    close: Callable[[Exception | None], None],
) -> None:
    """Runs a call to its end, and then calls `close`. So does a failure of `read`.

    It reads in a task of its own, and makes every write from this one: concurrent writes fail.
    """

    async def read_to_the_end() -> None:
        with on_failure(close), suppress(grpc.aio.AbortError):
            await read()

    reader = asyncio.create_task(read_to_the_end())
    try:
        await outbox.write_to(context)
    except (asyncio.InvalidStateError, grpc.aio.InternalError):
        pass  # The client has gone.
    except LinkClosedError:
        raise link_was_cut() from None
    except TimeoutError:
        raise stalled() from None
    finally:
        reader.cancel()
        outbox.discard()
        close(None)


async def abort(context: Context, error: Exception) -> NoReturn:
    """Ends a call with an error that the client raises again."""
    await context.abort(*encode_error(error))


def stalled() -> ServerUnavailableError:
    return ServerUnavailableError(f"this call moved no data for {STALL_SECONDS:g} s")


def link_was_cut() -> ServerUnavailableError:
    return ServerUnavailableError("its link through shared memory was cut")


async def _write_to_link(link: Link, message: Parts) -> None:
    pause = FIRST_PAUSE
    while not link.try_send(message):
        await asyncio.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE)
