"""The server's side of the links, which carry calls through shared memory."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError

from millpond_core.errors import MillpondError
from millpond_core.wire import fast_protobuf, invitation, transport
from millpond_core.wire.fast_protobuf import Received
from millpond_core.wire.messages import MAX_BUNDLED
from millpond_core.wire.shared_memory import Link, LinkClosedError
from millpond_replay.flow.conversations import Conversation
from millpond_replay.flow.sessions import on_failure
from millpond_replay.flow.table_thread import TableThread
from millpond_replay.rpc import calls
from millpond_replay.rpc.budget import Account

MOST_LINKS = 128
"""Further calls go over gRPC, which bounds the memory that a server shares."""

_BUNDLES_A_TURN = 4
_CHECKS_FOR_A_STALL = 4


class Links:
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


class LinkRequests:
    """Has the table thread read a call's requests itself, since the loop would only delay them.

    As over gRPC, it stops reading while the client leaves its answers unread, or while its
    `account` has no room for the next chunk or policy. A sampler has no such account.
    """

    def __init__(
        self,
        link: Link,
        kind: Any,
        assembler: transport.Assembler,
        conversation: Conversation,
        *,
        outbox: calls.LoopOutbox,
        account: Account | None,
        table_thread: TableThread,
    ) -> None:
        self._link = link
        self._kind = kind
        self._assembler = assembler
        self._conversation = conversation
        self._outbox = outbox
        self._account = account
        self._thread = table_thread
        self._unhandled: deque[Received] = deque()
        self._is_watched = False
        self._has_ended = False
        self._heard_at = time.monotonic()

    async def serve(self) -> None:
        """Starts the reading, and raises if it stalls. The call cancels this as it ends."""
        self._outbox.on_progress = self._resume_soon
        self._outbox.last_requests = self._last_requests
        if self._account:
            self._account.on_room = self._resume_soon
        self._resume_soon()
        try:
            while True:
                await asyncio.sleep(calls.STALL_SECONDS / _CHECKS_FOR_A_STALL)
                is_overdue = time.monotonic() - self._heard_at > calls.STALL_SECONDS
                if is_overdue and self._is_watched and self._assembler.is_midway:
                    raise calls.stalled()
        finally:
            self._thread.post(self._stop)

    def _resume_soon(self) -> None:
        self._thread.post(self._resume)

    # What follows runs on the table thread.

    def _resume(self) -> None:
        if not (self._is_watched or self._has_ended):
            with on_failure(self._fail):
                self._thread.watch(self._link, self._read)
                self._heard_at = time.monotonic()
                self._is_watched = True
                self._read()

    def _pause(self) -> None:
        self._is_watched = False
        self._thread.unwatch(self._link)

    def _stop(self) -> None:
        self._has_ended = True
        # Chunks and policies are large, so they go now. A sampler's messages are yet to be counted.
        if self._account:
            self._unhandled.clear()
        self._pause()

    def _last_requests(self) -> list[Any]:
        self._stop()
        self._link.refuse_more()
        with suppress(MillpondError):  # The link ends after its last message.
            while self._fetch():
                pass
        return [message for message, _ in self._unhandled]

    def _fail(self, error: Exception) -> None:
        self._stop()
        self._conversation.close(error)

    def _read(self) -> None:
        # A writer's chunks are stored while they are in the cache, so it gets one bundle a turn.
        with on_failure(self._fail):
            for _ in range(1 if self._account else _BUNDLES_A_TURN):
                if not (self._is_watched and (self._unhandled or self._fetch())):
                    return
                self._handle_what_may_be()

    def _fetch(self) -> bool:
        """Parses the next bundle, and says whether there was one. An empty one half-closes."""
        try:
            if (shared := self._link.receive()) is None:
                return False
            # The client could change the shared bytes after they were checked, but not this copy.
            with shared:
                serialized = bytes(shared)
            self._link.finish()
            bundle = fast_protobuf.parse(self._kind, serialized) if serialized else []
        except LinkClosedError:
            raise calls.link_was_cut() from None
        except DecodeError:
            raise MillpondError("a message in shared memory is malformed") from None
        calls.check_bundle(bundle)
        self._heard_at = time.monotonic()
        self._unhandled.extend(bundle)
        if not (bundle or self._has_ended):
            self._stop()
            self._conversation.half_close()
        return bool(bundle)

    def _handle_what_may_be(self) -> None:
        account = self._account
        whole_messages = []
        while self._unhandled and not self._outbox.is_backed_up:
            message, data = self._unhandled[0]
            if account and calls.begins_a_payload(message, self._assembler):
                if not account.has_room(MAX_BUNDLED):
                    break
                account.charge(message.piece.payload_size)
            self._unhandled.popleft()
            if whole := self._assembler.feed(message, data):
                whole_messages.append(whole)
        self._conversation.receive(whole_messages)
        if self._unhandled:
            self._pause()
