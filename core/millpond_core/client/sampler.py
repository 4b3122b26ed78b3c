"""The reading end of a stream of batches."""

import time
import uuid
from collections import deque
from typing import Any, Self

import torch

from millpond_core import codec
from millpond_core.batch import Batch
from millpond_core.client.connection import Connection
from millpond_core.client.stream import Stream
from millpond_core.errors import MillpondError
from millpond_core.pieces import Joiner
from millpond_core.priorities import checked_update
from millpond_core.proto import replay_pb2 as pb

_KEYS_A_MESSAGE = 1 << 16
_CHECK_SECONDS, _QUIET_SECONDS = 0.1, 0.02


class Sampler:
    """An iterator of batches that ends with the run. Made by `Client.sample`; for one thread.

    Batches arrive ahead of need. A path table's stay its own until `next` has asked the server for
    one, which lets it take back a batch that went stale, or that nobody used.
    """

    def __init__(
        self,
        connection: Connection,
        opening: pb.SampleRequest.Open,
        device: torch.device,
        timeout: float | None,
    ) -> None:
        self._device, self._timeout = device, timeout
        self._held: deque[tuple[int, Batch]] = deque()
        self._answer: Batch | pb.SampleResponse | None = None
        self._table, self._opening = opening.table, opening
        opening.sampler_id = str(uuid.uuid4())
        self._taking: int | None = None  # the batch of the take that is open
        self._unsent: list[pb.SampleRequest] = []  # updates made between calls
        self._waited = 0.0  # unknown to the server
        self._opened = self._windows = self._closed = False
        self._stream = Stream(connection, "Sample", self._greet, self._receive)
        self._stream.start(lambda: self._opened)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        self._check_open()
        started = time.monotonic()
        while True:
            with self._stream.lock:
                if self._windows and self._taking is None and not self._held:
                    # One is probably on its way, and asking would cost two more messages.
                    since = time.monotonic()
                    self._stream.wait(lambda: self._held, min(_QUIET_SECONDS, self._timeout or 1))
                    self._waited += time.monotonic() - since
                if self._windows and self._held and self._taking is None:
                    self._stream.send(pb.SampleRequest(used={"waited_seconds": self._waited}))
                    self._waited = 0.0
                    return self._held.popleft()[1]
                # An interrupted call may have left its question open.
                if self._taking is None and self._opened:
                    self._ask(time.monotonic() - started)
                self._wait_for_answer(started)
                answer, self._answer, self._taking = self._answer, None, None
            if isinstance(answer, Batch):
                return answer
            if answer is not None and answer.HasField("starved"):
                raise TimeoutError(f"no batch within {self._timeout:g} s: {answer.starved.reason}")

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sends them in the background. Batches that are on their way were drawn without them."""
        self._check_open()
        if not self._windows:
            raise MillpondError(f'table "{self._table}" serves paths, which have no priorities')
        keys, priorities = checked_update(keys, priorities)
        self._stream.check()
        for start in range(0, len(keys), _KEYS_A_MESSAGE):
            part = slice(start, start + _KEYS_A_MESSAGE)
            update = {"keys": keys[part].tobytes(), "priorities": priorities[part].tobytes()}
            with self._stream.lock:
                connected = self._opened and not self._stream.interrupted
                (self._stream.send if connected else self._unsent.append)(
                    pb.SampleRequest(update=update)
                )

    def close(self) -> None:
        """Returns once the table has every priority, and the batches that were prefetched."""
        self._closed = True
        self._stream.close(timeout=5.0)
        self._held.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise MillpondError("this sampler is closed")

    def _ask(self, waited: float) -> None:
        take = pb.SampleRequest.Take(batch_id=self._held[0][0] if self._held else 0)
        if self._timeout is not None:
            take.timeout_seconds = max(self._timeout - waited, 0.0)
        self._taking = take.batch_id
        self._stream.send(pb.SampleRequest(take=take))

    def _wait_for_answer(self, started: float) -> None:
        """Unless it is away the server keeps the time, so that no batch is taken as we give up."""
        stream, timeout = self._stream, self._timeout
        while not stream.wait(lambda: self._answer is not None, _CHECK_SECONDS):
            if stream.ended:
                raise StopIteration
            if stream.interrupted and timeout is not None and time.monotonic() > started + timeout:
                raise TimeoutError(f"no batch within {timeout:g} s: {stream.interrupted}")
            if self._taking is None and self._opened:
                return

    def _greet(self) -> None:
        self._opened = False
        self._joiner: Joiner[pb.SampleResponse] = Joiner()
        if self._windows:
            self._held.clear()
        self._stream.send(pb.SampleRequest(open=self._opening))

    def _resume(self, opened: pb.SampleResponse.Opened) -> None:
        if self._taking is not None and self._answer is None:
            ours = self._held and self._held[0][0] == self._taking == opened.last_taken
            self._answer = self._held[0][1] if ours else pb.SampleResponse(again={})
        self._held.clear()
        self._opened, self._windows = True, opened.windows
        while self._unsent:
            self._stream.send(self._unsent.pop(0))

    def _receive(self, piece: pb.SampleResponse, data: memoryview | None) -> None:
        if (whole := self._joiner.feed(piece, data)) is None:
            return
        message, payload = whole
        match message.WhichOneof("kind"):
            case "opened":
                self._resume(message.opened)
            case "batch":
                flat = codec.decode_batch(message.batch.envelope, payload)
                self._held.append((message.batch.id, flat.nested(self._device, ahead=True)))
                self._opening.last_batch = message.batch.id
            case "recall":
                self._held.clear()
            case "taken":
                self._answer = self._held.popleft()[1]
            case "again" | "starved":
                self._answer = message
