"""The table thread's side of the Write, Sample, TopPriorities and Publish calls.

A conversation turns the client's messages into calls on the broker, and is the peer that turns the
broker's answers into messages. Chunks are decoded and batches are encoded here, which keeps that
work off the event loop.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
from google.protobuf.message import Message

from millpond_core.data.arrays import Array
from millpond_core.data.batch import FlatBatch
from millpond_core.data.chunk import Chunk
from millpond_core.data.compression import Choice
from millpond_core.data.priorities import checked_update
from millpond_core.errors import ChunkError, MillpondError, refuse_config
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.limits import Limits
from millpond_core.system.run_info import Total
from millpond_core.system.settings import DEFAULT_PREFETCH, MAIN
from millpond_core.tensors.convert import batch_on_host
from millpond_core.wire import codec, transport
from millpond_replay.flow.broker import Broker
from millpond_replay.flow.records import Refusal
from millpond_replay.flow.sessions import (
    CreditRequest,
    Offer,
    SamplerOpening,
    SamplerSession,
    Seat,
    WriterOpening,
    WriterSession,
    on_failure,
)
from millpond_replay.run.policies import PublishCall
from millpond_replay.tables.store import Request


class Outbox(Protocol):
    """Where a call's messages go. The table thread calls it, and it never waits."""

    shares_memory: bool
    last_requests: Callable[[], list[Any]]
    """Stops a link's requests, and returns those that were sent and have not been handled."""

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
        self._outbox.send(pb.WriteResponse(opened=opened))

    def _decode(self, head: pb.WriteRequest.Chunk, payload: Array) -> Offer:
        version = head.version if head.HasField("version") else None
        chunk: Chunk | ChunkError
        try:
            chunk = codec.decode_chunk(head.envelope, payload, version, self._broker.settings)
        except ChunkError as error:
            chunk = error  # It is refused in its turn, since answers go in order.
        logged = {name: Total(each.sum, each.samples) for name, each in head.logged.items()}
        return Offer(head.sequence, chunk, head.in_doubt, logged)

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


class SampleConversation(Conversation):
    """`brief_status` gives the server's status, for a sampler that wants one with each batch."""

    def __init__(
        self, broker: Broker, outbox: Outbox, brief_status: Callable[[], pb.Status]
    ) -> None:
        super().__init__(broker, outbox)
        self._brief_status = brief_status
        self._wants_status = False
        self._session: SamplerSession | None = None
        self._declines_compression = False

    def answer_top_priorities(self, asked: pb.TopPrioritiesRequest) -> bool:
        """Sends one batch and ends the call. Returns False, and does neither, if it has no room."""
        if not self.has_room(1):
            return False
        with on_failure(self.end):
            self._declines_compression = asked.uncompressed
            request = Request(asked.count, fields=list(asked.fields) or None)
            self.batch(1, self._broker.samplers.top_priorities(asked.table, request), "auto")
            self.end(None)
        return True

    def _end_session(self, error: Exception | None) -> None:
        if self._session:
            self._broker.samplers.end(self._session, error)
        else:
            self.end(error)

    # From the client

    def _handle(self, message: pb.SampleRequest, payload: Array) -> None:
        samplers, session = self._broker.samplers, self._session
        if session is None:
            self._open(message.open)
        elif message.HasField("take"):
            take = message.take
            timeout = take.timeout_seconds if take.HasField("timeout_seconds") else math.inf
            samplers.take(session, take.batch_id, timeout)
        elif message.HasField("used"):
            samplers.used(session, message.used.waited_seconds, message.used.version)
        elif message.HasField("claim"):
            samplers.claim(session, message.claim.batch_id)
        elif message.HasField("update"):
            samplers.update_priorities(session, *decode_priorities(message.update))
        elif message.HasField("leave"):
            samplers.leave(session)
        else:
            raise MillpondError(
                'after "open" a sampler sends "take", "claim", "used", "update" or "leave"'
            )

    def _open(self, message: pb.SampleRequest.Open) -> None:
        broker = self._broker
        seat = Seat(
            group=message.seat.group,
            rank=message.seat.rank,
            world_size=message.seat.world_size,
            last_turn=message.seat.last_turn % 2**61,  # Later turns must still fit into 64 bits.
        )
        round_trip = message.round_trip_seconds
        opening = SamplerOpening(
            table=message.table,
            request=decode_request(message),
            seat=seat if message.HasField("seat") else None,
            runs_ahead=message.runs_ahead,
            round_trip=round_trip if 0 < round_trip < math.inf else 0.0,
            id=message.sampler_id,
            last_batch=message.last_batch % 2**61,  # Ids must stay within what a snapshot holds.
            prefetch=message.prefetch or DEFAULT_PREFETCH,
            shares_memory=self._outbox.shares_memory,
        )
        self._declines_compression = message.uncompressed
        self._wants_status = message.with_status
        self._session = broker.samplers.open(self, opening)
        serves_once = broker.feeds[opening.table].store.settings.serves_once
        opened = pb.SampleResponse.Opened(
            windows=not serves_once,
            takes_claims=serves_once and opening.may_claim,
            last_taken=broker.records.last_taken.get(opening.id, 0),
        )
        self._outbox.send(pb.SampleResponse(opened=opened))

    # To the client

    def has_room(self, most_batches: int) -> bool:
        return self._outbox.has_room(most_batches)

    def batch(self, batch_id: int, batch: FlatBatch, compress: Choice) -> None:
        on_host = batch_on_host(batch, None if self._declines_compression else compress)
        envelope, payload = codec.encode_batch(on_host)
        self._broker.settings.check("max_message_bytes", payload.size, "batch", refuse_config)
        head = pb.SampleResponse.Batch(id=batch_id, envelope=envelope)
        self._outbox.send_batch(pb.SampleResponse(batch=head), payload)

    def uses_on_their_way(self) -> int:
        return sum(message.HasField("used") for message in self._outbox.last_requests())

    def recall(self) -> None:
        self._outbox.send(pb.SampleResponse(recall={}))

    def taken(self) -> None:
        self._outbox.send(pb.SampleResponse(taken={}, status=self._status_if_wanted()))

    def granted(self, batch_id: int, turn: int = 0) -> None:
        granted = pb.SampleResponse.Granted(batch_id=batch_id, turn=turn)
        self._outbox.send(pb.SampleResponse(granted=granted, status=self._status_if_wanted()))

    def again(self) -> None:
        self._outbox.send(pb.SampleResponse(again={}))

    def starved(self, reason: str) -> None:
        self._outbox.send(pb.SampleResponse(starved={"reason": reason}))

    def _status_if_wanted(self) -> pb.Status | None:
        return self._brief_status() if self._wants_status else None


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
        )
        self._outbox.answer(pb.PublishResponse(version=version), 1)


def decode_request(message: pb.SampleRequest.Open) -> Request:
    return Request(
        size=message.size if message.HasField("size") else None,
        length=message.length if message.HasField("length") else None,
        fields=list(message.fields) or None,
        shares=dict(message.shares.by_source) if message.HasField("shares") else None,
        beta=message.beta if message.HasField("beta") else None,
    )


def decode_priorities(update: pb.SampleRequest.Update) -> tuple[Array, Array]:
    keys, priorities = update.keys, update.priorities
    if len(keys) % 8 or len(priorities) % 4:
        raise MillpondError("an update is whole int64 keys and float32 priorities")
    return checked_update(np.frombuffer(keys, "<i8"), np.frombuffer(priorities, "<f4"))
