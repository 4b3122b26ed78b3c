"""Lets a call's requests in, no faster than the server can take them, whichever way they come."""

import asyncio
import time
from collections import deque
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError

from millpond_core.errors import MillpondError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.wire import fast_protobuf, transport
from millpond_core.wire.fast_protobuf import Received
from millpond_core.wire.messages import MAX_BUNDLED
from millpond_core.wire.shared_memory import Link, LinkClosedError
from millpond_replay.flow.conversations import Conversation
from millpond_replay.flow.sessions import on_failure
from millpond_replay.flow.table_thread import TableThread
from millpond_replay.rpc import calls
from millpond_replay.rpc.budget import Account

_CHECKS_FOR_A_STALL = 4


class Intake:
    """Hands bundles of requests to a conversation, on the table thread.

    It takes no further bundle while the client leaves its answers unread, or while the `account`
    has no room for the next chunk or policy. That is what holds a client back.

    Args:
        assembler: Joins the pieces of payloads. It is None for a sampler, which sends none.
    """

    def __init__(
        self,
        conversation: Conversation,
        outbox: calls.LoopOutbox,
        table_thread: TableThread,
        assembler: transport.Assembler | None,
        account: Account,
    ) -> None:
        self._conversation = conversation
        self._outbox = outbox
        self._thread = table_thread
        self._assembler = assembler
        self._account = account
        self._loop = asyncio.get_running_loop()
        self._wants_more = asyncio.Event()
        self._link: Link | None = None
        self._kind: Any = None
        self._unhandled: deque[Received] = deque()
        self._is_listening = False
        self._has_ended = False
        self._heard_at = time.monotonic()

    async def read(self, first: list[Received], source: calls.Requests | Link) -> None:
        """Reads until the call cancels this. It raises if a payload stalls."""
        self._kind = type(first[0][0])
        self._outbox.on_progress = self._resume_soon
        if self._assembler:
            self._account.on_room = self._resume_soon
        self._link = source if isinstance(source, Link) else None
        self._thread.post(partial(self._take, first))
        watching = asyncio.create_task(self._watch_for_a_stall())
        try:
            if not isinstance(source, Link):
                async for bundle in source:
                    await self._wants_more.wait()
                    self._wants_more.clear()
                    self._thread.post(partial(self._take, bundle))
                    del bundle  # The call may now be idle for long, and must not hold this copy.
                await self._wants_more.wait()
                self._thread.post(partial(self._take, []))
            await watching
        finally:
            watching.cancel()
            self._thread.post(self._stop)

    async def _watch_for_a_stall(self) -> None:
        while self._assembler:
            await asyncio.sleep(calls.STALL_SECONDS / _CHECKS_FOR_A_STALL)
            is_overdue = time.monotonic() - self._heard_at > calls.STALL_SECONDS
            if is_overdue and self._is_listening and self._assembler.is_midway:
                self._thread.post(partial(self._fail, calls.stalled()))
        await asyncio.Future()

    def _resume_soon(self) -> None:
        if not self._is_listening:
            self._thread.post(self._resume)

    # What follows runs on the table thread.

    def _read_link(self) -> None:
        """Takes the link's next bundle. The event loop would only delay it."""
        assert self._link
        with on_failure(self._fail):
            try:
                if not self._is_listening or (shared := self._link.receive()) is None:
                    return
                # The client could change the shared bytes after a check, but not this copy.
                with shared:
                    serialized = bytes(shared)
                self._link.finish()
                self._take(fast_protobuf.parse(self._kind, serialized) if serialized else [])
            except LinkClosedError:
                raise calls.link_was_cut() from None
            except DecodeError:
                raise MillpondError("a message in shared memory is malformed") from None

    def _take(self, bundle: list[Received]) -> None:
        """Takes the next bundle. An empty one says that no more will come."""
        with on_failure(self._fail):
            if len(bundle) > MAX_BUNDLED:
                raise MillpondError(f"a bundle has up to {MAX_BUNDLED} messages")
            if not bundle and not self._has_ended:
                self._stop()
                self._conversation.half_close()
            self._unhandled.extend(bundle)
            self._resume()

    def _resume(self) -> None:
        if self._has_ended or not self._unhandled:
            return
        with on_failure(self._fail):
            was_listening, self._is_listening = self._is_listening, False
            self._conversation.receive(self._admitted())
            self._heard_at = time.monotonic()
            self._is_listening = not self._unhandled
            if self._link is None:
                if self._is_listening:
                    self._loop.call_soon_threadsafe(self._wants_more.set)
            elif self._is_listening and not was_listening:
                self._thread.watch(self._link, self._read_link)
            elif not self._is_listening:
                self._thread.unwatch(self._link)

    def _admitted(self) -> list[tuple[Any, Any]]:
        """Returns the messages that are now whole, each with its payload."""
        whole = []
        while self._unhandled and not self._outbox.is_backed_up:
            message, data = self._unhandled[0]
            if self._assembler and _begins_a_payload(message, self._assembler):
                if not self._account.has_room(MAX_BUNDLED):
                    break
                self._account.charge(_payload_bytes(message))
            self._unhandled.popleft()
            if not self._assembler:
                whole.append((message, transport.NO_PAYLOAD))
            elif assembled := self._assembler.feed(message, data):
                whole.append(assembled)
        return whole

    def _stop(self) -> None:
        self._has_ended = True
        self._is_listening = False
        self._unhandled.clear()
        if self._link:
            self._thread.unwatch(self._link)

    def _fail(self, error: Exception) -> None:
        self._stop()
        self._conversation.close(error)


def _payload_bytes(message: Any) -> int:
    on_card = message.chunk.card.size if isinstance(message, pb.WriteRequest) else 0
    return int(message.piece.payload_size + on_card)


def _begins_a_payload(message: Any, assembler: transport.Assembler) -> bool:
    """Says whether a writer's message begins a chunk, or a publisher's begins a policy."""
    if isinstance(message, pb.PublishRequest):
        return not assembler.is_midway
    if message.HasField("chunk"):
        return True
    if message.piece.payload_size:
        raise MillpondError('of a writer\'s messages, only "chunk" has a payload')
    return False
