"""The broker's answers as protobuf: made on the table thread, and sent from the event loop."""

import asyncio
from collections.abc import Iterable
from typing import Any

from millpond_core import codec
from millpond_core.batch import FlatBatch
from millpond_core.errors import ChunkError, RunFinishedError
from millpond_core.limits import check_size
from millpond_core.pieces import split
from millpond_core.proto import replay_pb2 as pb
from millpond_core.spec import Spec


class Outbox:
    """Messages for one call. It ends at the first None or exception."""

    def __init__(self) -> None:
        self.queue: asyncio.Queue[Iterable[Any] | Exception | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def end(self, error: Exception | None) -> None:
        self._loop.call_soon_threadsafe(self.queue.put_nowait, error)

    def _send(self, message: Any, payload: bytes | None = None) -> None:
        messages = [message] if payload is None else split(message, payload)
        self._loop.call_soon_threadsafe(self.queue.put_nowait, messages)


class WriterOutbox(Outbox):
    def opened(self, last_sequence: int, specs: dict[str, Spec]) -> None:
        encoded = {name: codec.encode_spec(spec) for name, spec in specs.items()}
        opened = pb.WriteResponse.Opened(last_sequence=last_sequence, specs=encoded)
        self._send(pb.WriteResponse(opened=opened))

    def answer(self, sequence: int, refusal: ChunkError | None) -> None:
        if refusal is None:
            self._send(pb.WriteResponse(ack=pb.WriteResponse.Ack(sequence=sequence)))
        else:
            late = isinstance(refusal, RunFinishedError)
            why = pb.WriteResponse.Refusal(
                sequence=sequence, reason=str(refusal), run_finished=late
            )
            self._send(pb.WriteResponse(refusal=why))

    def credit(self, length: int, version: int, weights: bytes | None) -> None:
        credit = pb.WriteResponse.Credit(length=length, version=version)
        self._send(pb.WriteResponse(credit=credit), weights)

    def finished(self) -> None:
        self._send(pb.WriteResponse(finished={}))


class SamplerOutbox(Outbox):
    def opened(self, windows: bool) -> None:
        self._send(pb.SampleResponse(opened={"windows": windows}))

    def batch(self, batch_id: int, batch: FlatBatch) -> None:
        envelope, payload = codec.encode_batch(batch)
        check_size(len(payload))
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
