"""The writers and samplers that the broker knows, and the far ends that it answers."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from millpond_core.batch import FlatBatch
from millpond_core.chunk import Chunk
from millpond_core.compression import Choice
from millpond_core.errors import ChunkError, MillpondError
from millpond_replay.records import Refusal, WriterRecord
from millpond_replay.store import Request, Store

log = logging.getLogger("millpond")


class WriterPeer(Protocol):
    def opened(self, record: WriterRecord, stores: list[Store], lineage: int) -> None: ...
    def answer(self, sequence: int, refusal: Refusal | None, chunks: int) -> None: ...
    def credit(self, length: int, version: int, weights: bytes | None) -> None: ...
    def finished(self) -> None: ...
    def end(self, error: Exception | None) -> None: ...


class SamplerPeer(Protocol):
    def opened(self, windows: bool, last_taken: int) -> None: ...
    def batch(self, batch_id: int, batch: FlatBatch, compress: Choice) -> None: ...
    def recall(self) -> None: ...
    def taken(self) -> None: ...
    def again(self) -> None: ...
    def starved(self, reason: str) -> None: ...
    def end(self, error: Exception | None) -> None: ...


class Opening(NamedTuple):
    """What a writer says as it connects."""

    id: str
    name: str
    tables: list[str]
    policy: str
    resumes: bool
    answered: int
    version: int
    env_failures: int


class Offer(NamedTuple):
    sequence: int
    chunk: Chunk | ChunkError
    in_doubt: bool


class Want(NamedTuple):
    lanes: int
    length: int
    after_sequence: int


@dataclass(eq=False)
class Lease:
    """Credit that a writer holds. It covers the chunks numbered above `after`, up to `until`."""

    lanes: int
    length: int
    version: int
    granted_at: float
    seconds: float
    after: int
    until: float = float("inf")


@dataclass(eq=False)
class WriterSession:
    peer: WriterPeer
    host: str = ""
    id: str = ""
    name: str = ""
    tables: list[str] = field(default_factory=list)
    pacers: list[str] = field(default_factory=list)  # those of the tables that hold it back
    policy: str = ""
    answered: int = 0  # the last sequence number with an ack or a refusal
    pending: deque[Offer] = field(default_factory=deque)
    want: Want | None = None
    leases: list[Lease] = field(default_factory=list)
    lease_seconds: float = 0.0  # what this writer has shown that it needs
    version_sent: int = 0
    record: WriterRecord = field(default_factory=WriterRecord)
    resumes: bool = False  # its lanes outlive the call
    for_good: bool = False  # it has said that it will not be back
    env_failures: int = 0
    lanes: int = 0
    steps: int = 0
    blocked_seconds: float = 0.0
    opened_at: float = field(default_factory=time.monotonic)
    heard_at: float = field(default_factory=time.monotonic)
    leaving: bool = False
    gone: bool = False
    unacknowledged: list[int] = field(default_factory=list)  # chunks that are stored

    def acknowledge(self) -> None:
        if chunks := self.unacknowledged:
            self.peer.answer(chunks[-1], None, len(chunks))
            chunks.clear()


class Take(NamedTuple):
    batch_id: int
    deadline: float


@dataclass(eq=False)
class SamplerSession:
    peer: SamplerPeer
    id: str = ""
    table: str = ""
    request: Request = field(default_factory=lambda: Request(None))
    held: deque[tuple[int, Any]] = field(default_factory=deque)  # ids, and the feed's notes
    prefetch: int = 2
    batches_sent: int = 0
    take: Take | None = None
    hungry: bool = False  # it has asked since it last got a batch, even if it then timed out
    claim: float = 0.0  # until when its batches are not recalled for another sampler
    gone: bool = False


@contextmanager
def on_failure(end: Callable[[Exception], None]) -> Iterator[None]:
    """A fault in the work for one session ends that session, and the server goes on."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, MillpondError):
            log.exception("a stream failed")
        end(error)
