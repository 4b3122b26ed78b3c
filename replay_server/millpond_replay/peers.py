"""The broker's answers as protobuf: made on the table thread, and sent from the event loop."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from millpond_core import codec
from millpond_core.batch import FlatBatch
from millpond_core.compression import Choice
from millpond_core.limits import Limits
from millpond_core.pieces import split
from millpond_core.proto import replay_pb2 as pb
from millpond_replay.records import Refusal, WriterRecord
from millpond_replay.store import Store

_MESSAGES_AHEAD = 4


class Outbox:
    """Messages for one call. It ends at the first None or exception."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.queue: asyncio.Queue[Iterable[Any] | Exception | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def end(self, error: Exception | None) -> None:
        self._loop.call_soon_threadsafe(self.queue.put_nowait, error)

    def _send(self, message: Any, payload: bytes | None = None) -> None:
        messages = [message] if payload is None else split(message, payload)
        self._loop.call_soon_threadsafe(self.queue.put_nowait, messages)


class WriterOutbox(Outbox):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._unanswered, self._answered = 0, asyncio.Event()

    async def admit(self, chunks: int) -> None:
        """Waits while the writer is a few such messages ahead, which is what holds it back."""
        while chunks and self._unanswered >= _MESSAGES_AHEAD * chunks:
            self._answered.clear()
            await self._answered.wait()
        self._unanswered += chunks

    def opened(self, record: WriterRecord, stores: list[Store], lineage: int) -> None:
        opened = pb.WriteResponse.Opened(
            last_sequence=record.last_stored,
            specs={store.name: codec.encode_spec(store.spec) for store in stores if store.spec},
            refusals=[each._asdict() for each in record.refusals],
            lineage=lineage,
            limits={name: getattr(self._limits, name) for name in Limits.model_fields},
        )
        if "auto" not in (choices := [store.settings.compress for store in stores]):
            opened.compress.CopyFrom(pb.WriteResponse.Names(names=itertools.chain(*choices)))
        self._send(pb.WriteResponse(opened=opened))

    def answer(self, sequence: int, refusal: Refusal | None, chunks: int) -> None:
        def sending() -> Iterator[pb.WriteResponse]:
            if refusal is None:
                yield pb.WriteResponse(ack=pb.WriteResponse.Ack(sequence=sequence))
            else:
                yield pb.WriteResponse(refusal=refusal._asdict())
            self._unanswered -= chunks
            self._answered.set()

        self._loop.call_soon_threadsafe(self.queue.put_nowait, sending())

    def credit(self, length: int, version: int, weights: bytes | None) -> None:
        credit = pb.WriteResponse.Credit(length=length, version=version)
        self._send(pb.WriteResponse(credit=credit), weights)

    def finished(self) -> None:
        self._send(pb.WriteResponse(finished={}))


class SamplerOutbox(Outbox):
    def opened(self, windows: bool, last_taken: int) -> None:
        self._send(pb.SampleResponse(opened={"windows": windows, "last_taken": last_taken}))

    def batch(self, batch_id: int, batch: FlatBatch, compress: Choice) -> None:
        envelope, payload = codec.encode_batch(batch, compress)
        self._limits.check("max_message_bytes", len(payload), "batch")
        head = pb.SampleResponse.Batch(id=batch_id, envelope=envelope)
        self._send(pb.SampleResponse(batch=head), payload)

    def recall(self) -> None:
        self._send(pb.SampleResponse(recall={}))

    def taken(self) -> None:
        self._send(pb.SampleResponse(taken={}))

    def again(self) -> None:
        self._send(pb.SampleResponse(again={}))

    def starved(self, reason: str) -> None:
        self._send(pb.SampleResponse(starved={"reason": reason}))
