"""Write, Sample and Publish calls from the server's own process, made on the caller's thread.

They have the messages and the conversations of the gRPC calls. But each request has had all its
effects by the time that it has been sent, so the same requests always get the same responses.
"""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from google.protobuf.message import Message

from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.interrupts import uninterrupted
from millpond_core.wire import codec, transport
from millpond_core.wire.card_channel import CardChannel
from millpond_core.wire.fast_protobuf import Parts, parse, serialize
from millpond_replay.flow.broker import Broker
from millpond_replay.flow.conversations import Conversation, PublishConversation, WriteConversation
from millpond_replay.flow.sample_conversation import SampleConversation
from millpond_replay.flow.table_thread import TableThread
from millpond_replay.monitor.status import Monitor


class StoppableClock:
    """The monotonic clock, unless `stopped_at` is set. It stands still during a direct request."""

    stopped_at: float | None = None

    def __call__(self) -> float:
        return self.stopped_at or time.monotonic()


class DirectCalls:
    """Begins such calls, and keeps their responses until `deliver`. `clock` is the broker's."""

    def __init__(
        self, broker: Broker, table_thread: TableThread, monitor: Monitor, clock: StoppableClock
    ) -> None:
        self._broker = broker
        self._table_thread = table_thread
        self._clock = clock
        self._calls: list[Call] = []
        sampling = partial(SampleConversation, broker, read_status=monitor.for_a_sampler)
        self._methods: dict[str, tuple[Any, Callable[..., Conversation]]] = {
            "Write": (pb.WriteRequest, partial(WriteConversation, broker, host="this process")),
            "Sample": (pb.SampleRequest, sampling),
            "Publish": (pb.PublishRequest, partial(PublishConversation, broker)),
        }

    def call(
        self, method: str, receive: Callable[[bytes], None], end: Callable[[Exception | None], None]
    ) -> "Call":
        """Begins a call. `receive` gets each serialised response, and `end` any error."""
        self._calls.append(Call(*self._methods[method], self._carry_out, receive, end))
        return self._calls[-1]

    def deliver(self) -> bool:
        """Passes on every response that has been made. Returns whether there was any."""
        had_any = False
        while any(call.responses for call in self._calls):
            had_any = True
            for call in self._calls:
                call.deliver()
        return had_any

    @uninterrupted
    def _carry_out(self, job: Callable[[], None]) -> None:
        with self._table_thread.working:
            # Draws are put off once they have taken some time, which would differ from run to run.
            self._clock.stopped_at = self._clock()
            try:
                job()
                self._broker.pump()
            finally:
                self._clock.stopped_at = None


class Call:
    """Both ends of one call: the client's way to send, and the `Outbox` of its conversation."""

    shares_memory = False
    card_channel: CardChannel | None = None
    is_backed_up = False

    def __init__(
        self,
        request_kind: Any,
        begin: Callable[["Call"], Conversation],
        carry_out: Callable[[Callable[[], None]], None],
        receive: Callable[[bytes], None],
        end: Callable[[Exception | None], None],
    ) -> None:
        self.responses: deque[Callable[[], None]] = deque()
        self._request_kind = request_kind
        self._carry_out = carry_out
        self._receive = receive
        self._end = end
        self._assembler = transport.Assembler()
        self._conversation = begin(self)

    def deliver(self) -> None:
        while self.responses:
            self.responses.popleft()()

    # For the client

    def try_send(self, message: Parts) -> bool:
        pieces = parse(self._request_kind, serialize(message))
        whole = [*filter(None, (self._assembler.feed(*each) for each in pieces))]
        self._carry_out(partial(self._conversation.receive, whole))
        return True

    def cancel(self) -> None:
        self._carry_out(partial(self._conversation.close, None))
        self.deliver()

    cut = cancel  # A client cuts its link if a send fails, and this call cannot begin again.

    # For the conversation

    def send(
        self, message: Message, payload: transport.Staged | codec.Payload | None = None
    ) -> None:
        pieces = [message] if payload is None else transport.frame(message, payload)
        self.responses.extend(partial(self._receive, serialize(each)) for each in pieces)

    send_batch = send

    def has_room(self, most_batches: int) -> bool:
        return True

    def answer(self, message: Message, payloads: int) -> None:
        self.send(message)

    def end(self, error: Exception | None) -> None:
        self.responses.append(partial(self._end, error))
