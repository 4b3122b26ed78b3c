"""A bidirectional call that runs in the background, and is made again if it breaks.

Its owner, such as a writer or a sampler, deals in whole messages and whole payloads. Only the
stream knows how those travel.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import Message

from millpond_core.client.connection import Connection, Outage
from millpond_core.client.outgoing import Outgoing
from millpond_core.data.arrays import Array
from millpond_core.errors import MillpondError
from millpond_core.system.interrupts import InterruptibleCondition, uninterrupted
from millpond_core.system.scheduling import schedule_as_batch_work
from millpond_core.wire import invitation, transport
from millpond_core.wire.card_channel import CardChannel, CardLostError
from millpond_core.wire.fast_protobuf import Parts, Received, parse
from millpond_core.wire.messages import MAX_BUNDLED, response_kind
from millpond_core.wire.shared_memory import Link, LinkClosedError
from millpond_core.wire.transport import Staged

POLL_SECONDS = 0.05
GRACE_SECONDS = 0.5
"""An answer that is asked for as a timeout passes has this long to arrive."""

_LEAST_OPENING_SECONDS = 1.0

log = logging.getLogger("millpond")


Relocate = Callable[[Connection, float], Connection | None]
"""Gives another server for a stream that has been without its own for so many seconds, or None."""


class Stream:
    """One logical stream, over as many calls as it takes.

    The callbacks run on a background thread. `on_connect`, `on_message` and `on_break` hold `lock`,
    which `wait` also holds while it tests its condition.

    Args:
        connection: The channel to call on.
        method: The name of the gRPC method.
        on_connect: Runs as each call begins, and must send again whatever had no answer.
        on_message: Gets each message with its payload.
        on_break: Runs after each failed call.
        decode: Turns a message's payload into what `on_message` gets. It runs without the lock, so
            that the owner does not wait for a large payload to be decoded.
        bundles: Whether the method's requests can be bundled.
        first_message_gets_an_answer: Is asked just before `on_connect`. Shared memory is offered
            only if it holds, since later messages wait for the server to show which way they go.
        receives_from_card: Whether the server may send tensors through `card_channel`.
        relocate: Is asked after each failed call. It runs without the lock.
        changed: The condition to use, and to notify of each change, if several streams share one.

    Attributes:
        ended: Whether the stream is over for good.
        interrupted: Why there is no working call at the moment, or "" while there is one.
        card_channel: The way through a GPU's memory, while the call has a link.
        may_use_card: It is true until that way has failed at either end.
    """

    def __init__(
        self,
        connection: Connection,
        method: str,
        *,
        on_connect: Callable[[], None],
        on_message: Callable[[Any, Any], None],
        on_break: Callable[[], None] = lambda: None,
        decode: Callable[[Any, Array], Any] = lambda message, payload: payload,
        bundles: bool = True,
        first_message_gets_an_answer: Callable[[], bool] = lambda: True,
        receives_from_card: bool = False,
        relocate: Relocate = lambda connection, seconds: None,
        changed: InterruptibleCondition | None = None,
    ) -> None:
        connection.owner.check()
        self._changed = changed or connection.new_condition()
        self.lock = self._changed.lock
        self.ended = False
        self.interrupted = ""
        self.card_channel: CardChannel | None = None
        self.may_use_card = True
        self._receives_from_card = receives_from_card
        self._connection = connection
        self._relocate = relocate
        self._method = method
        self._response_kind = response_kind(method)
        self._on_connect = on_connect
        self._on_message = on_message
        self._on_break = on_break
        self._decode = decode
        self._first_message_gets_an_answer = first_message_gets_an_answer
        self._largest_bundle = MAX_BUNDLED if bundles else 1
        self._closing = threading.Event()
        self._outgoing = Outgoing(self._largest_bundle)
        self._may_share_memory = connection.shares_memory
        self._assembler = transport.Assembler()
        self._call: Any = None
        self._error: Exception | None = None
        self._reader = threading.Thread(target=self._run, name="millpond-stream", daemon=True)

    def begin(self) -> None:
        """Makes the first call, in the background. A direct one has no thread, and never breaks."""
        if not (direct := self._connection.direct):
            return self._reader.start()
        with self.lock:
            self._call = direct.call(self._method, self._receive_serialized, self._end)
            self._outgoing = Outgoing(self._largest_bundle)
            self._outgoing.route(self._call)
            self._on_connect()

    def start(self, is_open: Callable[[], object], timeout: float | None = None) -> None:
        """Makes the first call, and waits until `is_open` holds.

        Raises:
            TimeoutError: `timeout` has passed, and the server does not answer.
        """
        started = time.monotonic()
        timeout = None if timeout is None else max(timeout, _LEAST_OPENING_SECONDS)
        self.begin()
        try:
            while not (self.wait(is_open, POLL_SECONDS) or self.ended):
                if reason := self.reason_to_give_up(started, timeout):
                    raise TimeoutError(f"no answer within {timeout:g} s: {reason}")
            self.check()
        except BaseException:
            self.close(0)
            raise

    @property
    def unsent_bytes(self) -> int:
        """The size of the messages that `send` has queued, and that have yet to leave."""
        return self._outgoing.urgent_bytes

    def reason_to_give_up(self, started: float, timeout: float | None) -> str | None:
        """Returns a reason if a wait has outlasted its timeout, and the server does not answer.

        A server that answers is only busy. gRPC would take up to 12 s to notice one that is frozen.
        """
        overdue = -math.inf if timeout is None else time.monotonic() - started - timeout
        if overdue > 0 and self.interrupted:
            return self.interrupted
        if overdue > POLL_SECONDS and self._connection.probe() is None:
            return self._connection.no_answer_reason
        return None

    def send(self, message: Message, may_linger: bool = False) -> None:
        """Sends one small message, ahead of any payload that is still queued.

        One that `may_linger` can wait a few milliseconds to leave with the next.
        """
        with self.lock:
            self._outgoing.put_first(message, may_linger)

    def send_last(self, message: Message) -> None:
        """Sends one small message, behind all that is queued."""
        with self.lock:
            self._outgoing.put(iter([[message.SerializeToString()]]), flush=True)

    def send_payload(
        self, make_head: Callable[[], Message], payload: Staged, flush: bool = True
    ) -> None:
        """Queues a payload. Unless `flush` is set, it waits to leave with later messages.

        `make_head` returns the message that describes it, and is called as it starts to leave.
        """

        def messages() -> Iterator[Parts]:
            yield from transport.frame(make_head(), payload)

        with self.lock:
            self._outgoing.put(messages(), flush)

    def flush(self) -> None:
        """Lets the queued payloads leave."""
        with self.lock:
            self._outgoing.flush()

    @uninterrupted
    def wait(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """Waits until `done` holds, and says whether it did before the timeout or a clean end.

        Raises the stream's error if it has failed.
        """
        with self._changed:
            self._changed.wait_for(lambda: done() or self.ended, timeout)
            if done():
                return True
            self.check()
            return False

    def check(self) -> None:
        """Raises the stream's error if it has failed, and `MillpondError` in a forked child."""
        self._connection.owner.check()
        if self._error:
            raise self._error

    def half_close(self) -> None:
        """Says that nothing follows what has been queued, and makes no further call."""
        with self.lock:
            self._closing.set()
            self._outgoing.end()

    def close(self, seconds: float | None, timeout: float | None = None) -> None:
        """Half-closes, gives the server this many seconds to end the call, and then cancels it.

        Args:
            seconds: The wait for a server that answers, however busy. None sets no limit.
            timeout: The wait for one that does not answer, such as a frozen one.
        """
        started = time.monotonic()
        deadline = math.inf if seconds is None else started + seconds
        self.half_close()
        try:
            while self._reader.is_alive() and time.monotonic() < deadline:
                if self.interrupted or self.reason_to_give_up(started, timeout):
                    break
                self._reader.join(POLL_SECONDS)
        finally:
            if self._call:
                self._call.cancel()

    def _run(self) -> None:
        schedule_as_batch_work()
        error = None
        try:
            self._call_until_it_ends()
        except MillpondError as failure:
            error = failure
        except Exception as failure:
            error = MillpondError(f"could not read the server's message: {failure}")
            error.__cause__ = failure
        if error and self._call:
            self._call.cancel()
        self._end(error)

    def _end(self, error: Exception | None) -> None:
        with self._changed:
            self._outgoing.end(discard=True)
            self._error = error
            self.ended = True
            self._changed.notify_all()

    def _call_until_it_ends(self) -> None:
        outage = Outage()
        while True:
            try:
                return self._call_once(outage)
            except grpc.RpcError as failure:
                reason = str(self._connection.translate(failure))
                with self.lock:
                    self.interrupted = reason
                    self._outgoing.end(discard=True)
                    self._on_break()
                    self._changed.notify_all()
                self._connection.back_off(outage, failure, self._closing)
                if other := self._relocate(
                    self._connection, time.monotonic() - (outage.since or 0)
                ):
                    self._connection = other
                    outage = Outage()

    def _call_once(self, outage: Outage) -> None:
        connection = self._connection
        connection.remind()
        with invitation.Invitation(self._may_share_memory) as invited:
            with self.lock:
                if self._closing.is_set():
                    return
                offer = invited.metadata if self._first_message_gets_an_answer() else ()
                self._outgoing = Outgoing(self._largest_bundle, awaits_route=bool(offer))
                self._assembler = transport.Assembler()
                self._on_connect()
                method = connection.bidirectional(self._method)
                self._call = method(iter(self._outgoing), metadata=connection.metadata + offer)
            link = self._link_for(invited) if offer else None
        self._outgoing.route(link)
        if link:
            self._read_link(link, outage)
        # A call that has had a link has no messages, and only says how it ends.
        for (received,) in self._call:
            connection.end_outage(outage)
            self._receive(received)

    def _link_for(self, invited: invitation.Invitation) -> Link | None:
        """Waits for the server to answer the invitation, and returns its link if it has one."""
        if invitation.METADATA_KEY not in dict(self._call.initial_metadata() or ()):
            return None
        try:
            return invited.take_link()
        except OSError:
            # This process is short of memory or of files. The next call does without.
            self._may_share_memory = False
            self._call.cancel()
            return None

    def _read_link(self, link: Link, outage: Outage) -> None:
        """Receives messages until the link ends, as it does when the call has."""
        if not self._call.add_callback(link.cut):
            link.cut()
        self.card_channel = CardChannel(link)
        if self._receives_from_card:
            self.card_channel.expect()
        try:
            with suppress(LinkClosedError):
                while True:
                    link.wait(None)
                    if (serialized := link.receive()) is not None:
                        self._connection.end_outage(outage)
                        self._receive_serialized(serialized)
                        link.finish()
        except CardLostError as error:
            log.warning("%s", error)  # Closing the link ends the call, and the next does without.
        finally:
            with self.lock:
                self.card_channel = None
                link.close()
                self.may_use_card &= not link.has_given_up_card

    def _receive_serialized(self, serialized: bytes | memoryview) -> None:
        self._receive(*parse(self._response_kind, serialized))

    def _receive(self, received: Received) -> None:
        if (whole := self._assembler.feed(*received)) is None:
            return
        message, payload = whole
        decoded = self._decode(message, payload)
        with self.lock:
            self.interrupted = ""
            self._on_message(message, decoded)
            self._changed.notify_all()
