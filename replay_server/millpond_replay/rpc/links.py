"""The server's side of the links, which carry calls through shared memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import starmap
from typing import Any

from google.protobuf.message import DecodeError

from millpond_core.errors import MillpondError, ServerUnavailableError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.wire import fast_protobuf, invitation, transport
from millpond_core.wire.fast_protobuf import Parts, Received
from millpond_core.wire.shared_memory import FIRST_PAUSE, LONGEST_PAUSE, Link, LinkClosedError
from millpond_replay.flow.conversations import Conversation
from millpond_replay.flow.sessions import on_failure
from millpond_replay.flow.table_thread import TableThread

MOST_LINKS = 128
"""Further calls go over gRPC, which bounds the memory that a server shares."""

_BUNDLES_A_TURN = 4


class Links:
    """Gives calls their links, and counts them."""

    def __init__(self, table_thread: TableThread) -> None:
        self._table_thread = table_thread
        self._is_allowed = invitation.is_allowed()
        self._count = 0

    @asynccontextmanager
    async def for_call(self, context: Any) -> AsyncIterator[Link | None]:
        """Answers the call's invitation, if it has one. Yields its link, or None."""
        invited = dict(context.invocation_metadata() or ()).get(invitation.METADATA_KEY)
        has_room = self._is_allowed and self._count < MOST_LINKS
        link = invitation.accept(invited) if invited and has_room else None
        if link is None:
            yield None
            return
        self._count += 1
        try:
            await context.send_initial_metadata([(invitation.METADATA_KEY, "accepted")])
            yield link
        finally:
            self._count -= 1
            asyncio.get_running_loop().remove_reader(link)
            link.cut()
            # The table thread may be watching it, so it is that thread that closes it.
            self._table_thread.post(partial(self._table_thread.unwatch, link))
            self._table_thread.post(link.close)

    def serve_sampler(self, link: Link, conversation: Conversation) -> None:
        """Has the table thread read a sampler's requests itself, between its other jobs.

        They are small and never wait for room, so the event loop would only delay them.
        """
        thread = self._table_thread
        assembler = transport.Assembler()

        def end(error: Exception | None) -> None:
            thread.unwatch(link)
            conversation.close(error)

        def handle_what_has_come() -> None:
            with on_failure(end):
                for _ in range(_BUNDLES_A_TURN):
                    if (bundle := _receive(link, pb.SampleRequest)) is None:
                        return None
                    if not bundle:
                        return end(None)
                    conversation.receive(filter(None, starmap(assembler.feed, bundle)))

        thread.post(partial(thread.watch, link, handle_what_has_come))


async def read(link: Link, kind: Any) -> AsyncIterator[list[Received]]:
    """Yields the client's requests, which are of the class `kind`, until it half-closes."""
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    while True:
        # This waits even if a message is there, so that a fast client cannot keep the loop.
        is_readable.clear()
        loop.add_reader(link, is_readable.set)
        await is_readable.wait()
        loop.remove_reader(link)
        bundle = _receive(link, kind)
        if bundle == []:
            return
        if bundle:
            yield bundle


def _receive(link: Link, kind: Any) -> list[Received] | None:
    """Returns the next bundle, or None if none has come. An empty one is the half-close."""
    try:
        if (shared := link.receive()) is None:
            return None
        # The client could change the shared bytes after they were checked, but not this copy.
        serialized = bytes(shared)
        link.finish()
        return fast_protobuf.parse(kind, serialized) if serialized else []
    except LinkClosedError:
        raise was_cut() from None
    except DecodeError:
        raise MillpondError("a message in shared memory is malformed") from None


def was_cut() -> ServerUnavailableError:
    return ServerUnavailableError("its link through shared memory was cut")


async def write(link: Link, message: Parts) -> None:
    pause = FIRST_PAUSE
    while not link.try_send(message):
        await asyncio.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE)
