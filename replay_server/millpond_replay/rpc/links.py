"""The server's side of the links, which carry calls through shared memory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from millpond_core.wire import invitation
from millpond_core.wire.shared_memory import Link
from millpond_replay.flow.table_thread import TableThread
from millpond_replay.rpc import calls

MOST_LINKS = 128
"""Further calls go over gRPC, which bounds the memory that a server shares."""


class SharedMemoryLinks:
    """Gives calls their links, and counts them."""

    def __init__(self, table_thread: TableThread) -> None:
        self._table_thread = table_thread
        self._is_allowed = invitation.is_allowed()
        self._count = 0

    @asynccontextmanager
    async def for_call(self, context: calls.Context) -> AsyncIterator[Link | None]:
        """Answers the call's invitation, if it has one. Yields its link, or None."""
        metadata: Any = context.invocation_metadata() or ()
        invited = dict(metadata).get(invitation.METADATA_KEY)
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
            link.cut()
            # The table thread may be watching it, so it is that thread that closes it.
            self._table_thread.post(partial(self._table_thread.unwatch, link))
            self._table_thread.post(link.close)
