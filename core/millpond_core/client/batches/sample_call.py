"""One table on one server, as a sampler reaches it: an inbox on a stream that reconnects."""

from collections.abc import Callable
from functools import partial

from millpond_core.client.batches.inbox import Arrival, Inbox
from millpond_core.client.connection import Connection
from millpond_core.client.stream import Stream
from millpond_core.data.arrays import Array
from millpond_core.data.batch import FlatBatch
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.interrupts import InterruptibleCondition
from millpond_core.wire import codec
from millpond_core.wire.card_channel import Card

_KEYS_PER_MESSAGE = 1 << 16
_MAX_UNSENT_BYTES = 16 << 20


class SampleCall:
    """The caller of each method holds `changed`.

    Args:
        changed: The condition that all the streams of a sampler share.
        make_batch: Runs on the stream's thread, as a batch arrives.
        card: The GPU through whose memory batches may come, if any.
        published: As for `Inbox`.
        on_message: Is given the inbox, and what is to go into it.
        on_break: Is called after a call has failed.
    """

    def __init__(
        self,
        connection: Connection,
        opening: pb.SampleRequest.Open,
        *,
        changed: InterruptibleCondition,
        make_batch: Callable[[FlatBatch], object],
        card: Card | None,
        published: Callable[[str], int],
        on_message: Callable[[Inbox, pb.SampleResponse, Arrival | None], None],
        on_break: Callable[[Connection], None],
    ) -> None:
        self.connection = connection
        self.inbox = Inbox(opening, lambda message: self.stream.send(message), published)
        self._make_batch = make_batch
        self._card = card
        self._on_message = partial(on_message, self.inbox)
        self._on_break = on_break
        self._kept_updates: list[pb.SampleRequest] = []  # These wait for the next call.
        self._kept_bytes = 0
        self.stream: Stream = Stream(
            connection,
            "Sample",
            on_connect=self._connect,
            on_message=self._receive,
            on_break=self._note_break,
            decode=self._decode,
            receives_from_card=card is not None,
            changed=changed,
        )

    @property
    def has_room_for_priorities(self) -> bool:
        return self.stream.unsent_bytes + self._kept_bytes < _MAX_UNSENT_BYTES

    def send_priorities(self, keys: Array, priorities: Array) -> None:
        """Sends them now, or on the next call. Those for a shard that is down are dropped."""
        for start in range(0, len(keys), _KEYS_PER_MESSAGE):
            part = slice(start, start + _KEYS_PER_MESSAGE)
            update = {"keys": keys[part].tobytes(), "priorities": priorities[part].tobytes()}
            message = pb.SampleRequest(update=update)
            if self.inbox.is_open:
                self.stream.send(message, may_linger=True)
            elif not self.inbox.opening.in_parts:
                self._kept_updates.append(message)
                self._kept_bytes += message.ByteSize()

    def _connect(self) -> None:
        self.inbox.opening.card = self._card.name if self._card and self.stream.may_use_card else ""
        self.inbox.connect()

    def _decode(self, message: pb.SampleResponse, payload: Array) -> Arrival | None:
        if not message.HasField("batch"):
            return None
        on_card = ()
        if self._card and self.stream.card_channel and message.batch.HasField("card"):
            on_card = self.stream.card_channel.take(self._card, message.batch.card)
        batch = codec.decode_batch(message.batch.envelope, payload, on_card)
        return Arrival(self._make_batch(batch), batch.info.get(("version",)))

    def _receive(self, message: pb.SampleResponse, arrival: Arrival | None) -> None:
        self._on_message(message, arrival)
        if self._kept_updates and self.inbox.is_open:
            for update in self._kept_updates:
                self.stream.send(update)
            self._kept_updates, self._kept_bytes = [], 0

    def _note_break(self) -> None:
        self.inbox.disconnect()
        self._on_break(self.connection)
