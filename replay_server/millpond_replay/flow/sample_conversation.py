"""The table thread's side of a Sample call."""

import math
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.batch import FlatBatch
from millpond_core.data.placed import only_gpu_of
from millpond_core.data.priorities import checked_update
from millpond_core.errors import MillpondError, refuse_config
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.settings import DEFAULT_PREFETCH
from millpond_core.tensors.card import card_of
from millpond_core.tensors.convert import batch_on_host
from millpond_core.wire import codec
from millpond_core.wire.messages import SAMPLE_PROTOCOL, check_protocol
from millpond_replay.flow import table_requests
from millpond_replay.flow.broker import Broker
from millpond_replay.flow.conversations import Conversation, Outbox
from millpond_replay.flow.sessions import SamplerOpening, SamplerSession, Seat
from millpond_replay.tables.requests import Order, Request
from millpond_replay.tables.store import Store

_RATES_SECONDS = 1.0

_Encoded: TypeAlias = tuple[pb.Envelope, codec.Payload, pb.CardPlace | None]


class SampleConversation(Conversation):
    """`read_status` gives the server's status, with the recent rates if it is told to."""

    _store: Store

    def __init__(
        self, broker: Broker, outbox: Outbox, read_status: Callable[[bool], pb.Status]
    ) -> None:
        super().__init__(broker, outbox)
        self._read_status = read_status
        self._session: SamplerSession | None = None
        self._declines_compression = False
        self._samplers_card = ""
        self._last_stock: Mapping[str, Any] | None = None
        self._follows_status = False
        self._rates_sent_at: float | None = None
        self._inserted_at_last_status = 0

    def _end_session(self, error: Exception | None) -> None:
        if self._session:
            self._broker.samplers.end(self._session, error)
        else:
            self.end(error)

    # From the client

    def _handle(self, message: pb.SampleRequest, payload: Array) -> None:
        samplers, session = self._broker.samplers, self._session
        if session is None:
            return self._open(message.open)
        session.published = message.published or session.published
        match message.WhichOneof("kind"):
            case "ack":
                samplers.acknowledge(session, message.ack.batch, message.ack.waited_seconds)
            case "want":
                samplers.want(session, message.want.batch, message.want.gives_up)
            case "rewind":
                samplers.rewind(session, message.rewind.batch)
                self._last_stock = None
                self._outbox.send(pb.SampleResponse(rewound={}))
            case "leave":
                samplers.leave(session, message.leave.batch)
            case "update":
                samplers.update_priorities(session, *_decode_priorities(message.update))
            case "follow_status":
                self._follows_status, self._rates_sent_at = True, None
            case "part":
                samplers.order(session, Order([*message.part.counts], message.part.shift))
            case "elsewhere":
                others = message.elsewhere
                samplers.note_elsewhere(session, others.spare, others.lacking, others.highest)
            case _:
                raise MillpondError('a sampler sends "open" once, and no message without a kind')

    def _open(self, message: pb.SampleRequest.Open) -> None:
        check_protocol(client=message.protocol, server=SAMPLE_PROTOCOL)
        seat = message.seat
        opening = SamplerOpening(
            table=message.table,
            request=_decode_request(message),
            id=message.sampler_id or str(uuid.uuid4()),
            call=message.call,
            used_through=message.used_through if message.HasField("used_through") else None,
            prefetch=message.prefetch or DEFAULT_PREFETCH,
            seat=Seat(seat.group, seat.rank, seat.world_size)
            if message.HasField("seat")
            else Seat(),
            in_parts=message.in_parts,
            shares_memory=self._outbox.shares_memory,
        )
        self._declines_compression = message.uncompressed
        self._samplers_card = message.card
        feeds = self._broker.feeds
        self._store = feeds[opening.table].store
        self._session = self._broker.samplers.open(self, opening)
        queue = feeds.queues.get(opening.table)
        opened = pb.SampleResponse.Opened(
            protocol=SAMPLE_PROTOCOL,
            table=table_requests.describe(feeds, pb.TableRequest(table=opening.table)),
            serves_once=queue is not None,
            used_through=self._session.used,
        )
        self._outbox.send(pb.SampleResponse(opened=opened))
        if queue and queue.store.version:
            self.version(queue.store.version)

    # To the client

    def has_room(self, most_batches: int) -> bool:
        return self._outbox.has_room(most_batches)

    def batch(self, number: int, batch: FlatBatch, oldest_version: int | None) -> None:
        envelope, payload, place = self._put_on_card(batch) or self._encode_on_host(batch)
        has_news = self._store.inserted != self._inserted_at_last_status
        if self._are_rates_due() or (has_news and self._follows_status):
            self._send_status()
        head = {"number": number, "envelope": envelope, "oldest_version": oldest_version}
        self._outbox.send_batch(pb.SampleResponse(batch=head | {"card": place}), payload)

    def version(self, version: int) -> None:
        self._outbox.send(pb.SampleResponse(version={"version": version}))

    def waiting(self, reason: str) -> None:
        self._outbox.send(pb.SampleResponse(waiting={"reason": reason}))

    def ask_to_rewind(self) -> None:
        self._outbox.send(pb.SampleResponse(rewind_wanted={}))

    def report(self, stock: Mapping[str, Any] | None) -> None:
        if self._outbox.is_backed_up:
            return  # Each of these replaces the last, so they need not pile up for a slow reader.
        if stock != self._last_stock:
            self._last_stock = stock
            self._outbox.send(pb.SampleResponse(stock=stock))
        # Any later status comes with a batch, so that timing cannot change what a learner counts.
        # Only a shard may have no batch to send for long.
        if (stock or self._rates_sent_at is None) and self._are_rates_due():
            self._send_status()

    def _put_on_card(self, batch: FlatBatch) -> _Encoded | None:
        """Encodes a batch with its tensors in the GPU's shared memory, or returns None."""
        if not (self._samplers_card and (channel := self._outbox.card_channel)):
            return None
        gpu = only_gpu_of([*batch.columns.values(), *batch.state.values(), *batch.info.values()])
        if not (gpu and (card := card_of(gpu)) and card.name == self._samplers_card):
            return None
        envelope, payload = codec.encode_batch(batch)
        if payload.size + payload.card_size > self._broker.settings.max_message_bytes:
            return None  # It may yet pass once the host has compressed it.
        place = channel.put(card, payload.on_card, payload.card_size)
        return (envelope, payload, place) if place else None

    def _encode_on_host(self, batch: FlatBatch) -> _Encoded:
        compress = None if self._declines_compression else self._store.settings.compress
        envelope, payload = codec.encode_batch(batch_on_host(batch, compress))
        self._broker.settings.check("max_message_bytes", payload.size, "batch", refuse_config)
        return envelope, payload, None

    def _are_rates_due(self) -> bool:
        last = -math.inf if self._rates_sent_at is None else self._rates_sent_at
        return self._follows_status and self._broker.clock() >= last + _RATES_SECONDS

    def _send_status(self) -> None:
        if with_rates := self._are_rates_due():
            self._rates_sent_at = self._broker.clock()
        self._inserted_at_last_status = self._store.inserted
        self._outbox.send(pb.SampleResponse(status=self._read_status(with_rates)))


def _decode_request(message: pb.SampleRequest.Open) -> Request:
    return Request(
        size=message.size if message.HasField("size") else None,
        length=message.length if message.HasField("length") else None,
        fields=list(message.fields) or None,
        shares=dict(message.shares.by_source) if message.HasField("shares") else None,
        beta=message.beta if message.HasField("beta") else None,
        transitions=message.transitions,
    )


def _decode_priorities(update: pb.SampleRequest.Update) -> tuple[Array, Array]:
    keys, priorities = update.keys, update.priorities
    if len(keys) % 8 or len(priorities) % 4:
        raise MillpondError("an update is whole int64 keys and float32 priorities")
    return checked_update(np.frombuffer(keys, "<i8"), np.frombuffer(priorities, "<f4"))
