"""The table thread's side of the Write and Publish calls, and what they share with Sample.

A conversation turns the client's messages into calls on the broker, and is the peer that turns the
broker's answers into messages. Chunks are decoded and batches are encoded here, which keeps that
work off the event loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Protocol

from google.protobuf.message import Message

from millpond_core.data.arrays import Array
from millpond_core.data.chunk import Chunk
from millpond_core.data.placed import Placed
from millpond_core.errors import ChunkError, MillpondError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.limits import Limits
from millpond_core.system.run_info import Total
from millpond_core.system.settings import MAIN
from millpond_core.tensors.card import card_of
from millpond_core.tensors.transfer import record_stream
from millpond_core.wire import codec, transport
from millpond_core.wire.card_channel import Card, CardChannel
from millpond_replay.flow.broker import Broker
from millpond_replay.flow.records import Refusal
from millpond_replay.flow.sessions import (
    CreditRequest,
    Offer,
    WriterOpening,
    WriterSession,
    on_failure,
)
from millpond_replay.run.policies import PublishCall


class Outbox(Protocol):
    """Where a call's messages go. The table thread calls it, and it never waits."""

    shares_memory: bool
    card_channel: CardChannel | None

    @property
    def is_backed_up(self) -> bool:
        """Whether the client has left so many messages unread that it should get no more."""

    def send(self, message: Message, payload: transport.Staged | None = None) -> None: ...

    def has_room(self, most_batches: int) -> bool:
        """Says whether a batch may be sent now, as `SamplerPeer.has_room` does."""

    def send_batch(self, message: Message, payload: codec.Payload) -> None:
        """Copies a batch and sends it. It takes up room until it has left."""

    def answer(self, message: Message, payloads: int) -> None:
        """Sends the answer to this many chunks or policies, which lets as many more be read."""

    def end(self, error: Exception | None) -> None: ...


class Conversation(ABC):
    """A fault in any of these methods ends this call, and no other."""

    def __init__(self, broker: Broker, outbox: Outbox) -> None:
        self._broker = broker
        self._outbox = outbox
        self._ended = False

    def receive(self, messages: Iterable[tuple[Any, Array]]) -> None:
        """Takes the client's next messages, each with its payload."""
        with on_failure(self.close):
            for message, payload in messages:
                if self._ended:
                    return
                self._handle(message, payload)

    def half_close(self) -> None:
        """Learns that the client will send no more."""
        self.close(None)

    def close(self, error: Exception | None) -> None:
        """Ends the session and the call, unless they have ended already."""
        if not self._ended:
            self._end_session(error)

    def end(self, error: Exception | None) -> None:
        """The broker calls this once the session is over."""
        self._ended = True
        self._outbox.end(error)

    @abstractmethod
    def _handle(self, message: Any, payload: Array) -> None: ...

    @abstractmethod
    def _end_session(self, error: Exception | None) -> None: ...


class WriteConversation(Conversation):
    def __init__(self, broker: Broker, outbox: Outbox, host: str) -> None:
        super().__init__(broker, outbox)
        self._host = host
        self._session: WriterSession | None = None
        self._card: Card | None = None

    def half_close(self) -> None:
        if self._session and not self._ended:
            with on_failure(self.close):
                self._broker.writers.leave(self._session)

    def _end_session(self, error: Exception | None) -> None:
        if self._session:
            self._broker.writers.end(self._session, error)
        else:
            self.end(error)

    # From the client

    def _handle(self, message: pb.WriteRequest, payload: Array) -> None:
        writers, session = self._broker.writers, self._session
        if session is None:
            self._open(message.open)
        elif message.HasField("chunk"):
            writers.offer(session, self._decode(message.chunk, payload))
        elif message.HasField("want_credit"):
            want = message.want_credit
            request = CreditRequest(want.lanes, want.length, want.after_sequence)
            writers.ask_for_credit(session, request)
        elif message.HasField("leave"):
            writers.leave(session, for_good=True)
        else:
            raise MillpondError('after "open" come "chunk", "want_credit" or "leave"')

    def _open(self, message: pb.WriteRequest.Open) -> None:
        broker = self._broker
        opening = WriterOpening(
            id=message.writer_id,
            tables=list(message.tables),
            name=message.name,
            policy=message.policy or MAIN,
            resumes=message.resumes,
            answered=message.answered,
            version=message.version,
            env_failures=message.env_failures,
            host=self._host,
            shares_memory=self._outbox.shares_memory,
        )
        self._session = session = broker.writers.open(self, opening)
        stores = [broker.feeds[name].store for name in session.tables]
        opened = pb.WriteResponse.Opened(
            last_sequence=session.record.last_stored,
            specs={store.name: codec.encode_spec(store.spec) for store in stores if store.spec},
            refusals=[each._asdict() for each in session.record.refusals],
            lineage=broker.records.lineage,
            limits={name: getattr(broker.settings, name) for name in Limits.model_fields},
        )
        # If any table leaves the choice of fields to compress open, so is the writer's.
        choices = [store.settings.compress for store in stores]
        if "auto" not in choices:
            names = [name for choice in choices for name in choice]
            opened.compress.CopyFrom(pb.WriteResponse.Names(names=names))
        gpus = [store.device for store in stores if store.device.type == "cuda"]
        if gpus and (channel := self._outbox.card_channel) and (card := card_of(gpus[0])):
            channel.expect()
            self._card, opened.card = card, card.name
        self._outbox.send(pb.WriteResponse(opened=opened))

    def _decode(self, head: pb.WriteRequest.Chunk, payload: Array) -> Offer:
        version = head.version if head.HasField("version") else None
        on_card = self._take_from_card(head.card, payload) if head.HasField("card") else ()
        limits = self._broker.settings
        chunk: Chunk | ChunkError
        try:
            chunk = codec.decode_chunk(head.envelope, payload, version, limits, on_card)
            if head.first_versions:
                chunk.set_first_versions(head.first_versions)
        except ChunkError as error:
            chunk = error  # It is refused in its turn, since answers go in order.
        logged = {name: Total(each.sum, each.samples) for name, each in head.logged.items()}
        return Offer(head.sequence, chunk, head.in_doubt, logged)

    def _take_from_card(self, place: pb.CardPlace, payload: Array) -> Placed:
        if not (self._card and self._outbox.card_channel):
            raise MillpondError('a chunk has "card", but this call was offered no GPU')
        self._broker.settings.check("max_message_bytes", len(payload) + place.size, "chunk")
        # The client could change the shared bytes after a check, but not this copy.
        record_stream(copy := self._outbox.card_channel.take(self._card, place))
        return copy

    # To the client

    def acknowledge(self, sequence: int, chunks: int) -> None:
        ack = pb.WriteResponse.Ack(sequence=sequence)
        self._outbox.answer(pb.WriteResponse(ack=ack), chunks)

    def refuse(self, refusal: Refusal) -> None:
        self._outbox.answer(pb.WriteResponse(refusal=refusal._asdict()), 1)

    def credit(self, length: int, version: int, weights: bytes | None) -> None:
        credit = pb.WriteResponse.Credit(length=length, version=version)
        self._outbox.send(pb.WriteResponse(credit=credit), weights)

    def notice(self, text: str) -> None:
        self._outbox.send(pb.WriteResponse(notice={"text": text}))

    def finished(self) -> None:
        self._outbox.send(pb.WriteResponse(finished={}))


class PublishConversation(Conversation):
    def __init__(self, broker: Broker, outbox: Outbox) -> None:
        super().__init__(broker, outbox)
        self._call = PublishCall()

    def _end_session(self, error: Exception | None) -> None:
        self._broker.run.policies.end_call(self._call)
        self.end(error)

    def _handle(self, message: pb.PublishRequest, payload: Array) -> None:
        run = self._broker.run
        if message.sequence <= 1:
            run.note_new_publisher()
        version = run.policies.publish(
            self._call,
            message.name or MAIN,
            payload.data,
            publisher_id=message.publisher_id,
            sequence=message.sequence,
            after_version=message.after_version,
            resumes=message.resumes,
            version=message.version,
            is_last=message.is_last,
        )
        self._outbox.answer(pb.PublishResponse(version=version), 1)
