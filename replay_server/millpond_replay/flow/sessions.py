"""Sessions: what the table thread knows of each writer and sampler while its call is open.

A session answers its client through a peer. The peer is a gRPC call in a server, and a list in a
test. The messages are those of replay.proto, which also gives their order.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from millpond_core.data.batch import FlatBatch
from millpond_core.data.chunk import Chunk
from millpond_core.errors import ChunkError, MillpondError
from millpond_core.system.run_info import Total
from millpond_core.system.settings import DEFAULT_PREFETCH, MAIN
from millpond_replay.flow.records import Refusal, WriterRecord
from millpond_replay.tables.requests import Order, Request, Reservation

log = logging.getLogger("millpond")

Clock: TypeAlias = Callable[[], float]
"""Gives the time in seconds, as `time.monotonic` does."""

LONGEST_NAME = 100


@contextmanager
def on_failure(end: Callable[[Exception], None]) -> Iterator[None]:
    """Passes any exception to `end`, so that it ends one session and the server goes on."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, MillpondError):
            log.exception("a stream failed")
        end(error)


# Writers


class WriterPeer(Protocol):
    def acknowledge(self, sequence: int, chunks: int) -> None:
        """Says that this many chunks, the last of which is `sequence`, have been stored."""

    def refuse(self, refusal: Refusal) -> None:
        """Says that one chunk has not been stored."""

    def credit(self, length: int, version: int, weights: bytes | None) -> None:
        """Grants credit. The weights are None if this call has had that version."""

    def notice(self, text: str) -> None:
        """Says why credit is held back, where waiting is unlikely to be the cure."""

    def finished(self) -> None:
        """Answers a request for credit once the run has finished."""

    def end(self, error: Exception | None) -> None:
        """Ends the call."""


class WriterOpening(NamedTuple):
    """What a writer says as it connects: the message `WriteRequest.Open`, and its address."""

    id: str
    tables: list[str]
    name: str = ""
    policy: str = MAIN
    resumes: bool = False
    answered: int = 0
    version: int = 0
    env_failures: int = 0
    host: str = ""
    shares_memory: bool = False


class Offer(NamedTuple):
    """A chunk that has arrived, or the error that decoding it met."""

    sequence: int
    chunk: Chunk | ChunkError
    in_doubt: bool = False
    logged: Mapping[str, Total] = {}


class CreditRequest(NamedTuple):
    """The message `WriteRequest.WantCredit`."""

    lanes: int
    length: int
    after_sequence: int


@dataclass(eq=False, kw_only=True)
class Lease:
    """Credit that a writer holds.

    Attributes:
        length: The steps of each lane that have yet to arrive.
        version: The policy version that it was granted with.
        seconds: How long after `granted_at` the tables go on counting on it.
        after: It covers the chunks whose sequence numbers are above this.
        until: The last chunk that it covers, which is known once the writer asks again.
    """

    lanes: int
    length: int
    version: int
    granted_at: float
    seconds: float
    after: int
    until: float = math.inf

    @property
    def ends_at(self) -> float:
        return self.granted_at + self.seconds


@dataclass(eq=False, kw_only=True)
class WriterSession:
    peer: WriterPeer
    opening: WriterOpening
    record: WriterRecord
    name: str  # No other writer that is connected has this name.
    tables: list[str]
    pacers: list[str]  # These are the tables that can make it wait.

    # Chunks
    answered: int  # The last sequence number that was stored or refused.
    pending: deque[Offer] = field(default_factory=deque)
    unacknowledged: list[int] = field(default_factory=list)  # These are stored already.
    leaving: bool = False  # It ends once its pending chunks have their answers.
    for_good: bool = False  # It has said that it will not be back.

    # Credit
    credit_request: CreditRequest | None = None
    leases: list[Lease] = field(default_factory=list)
    lease_seconds: float = 0.0  # It has shown that it needs this long to use its credit.
    version_sent: int = 0
    admitted: bool = False  # It has had credit, so its tables count on its lanes.
    notice: str = ""  # The last reason that it was given for getting no credit.

    # For the status
    opened_at: float
    heard_at: float
    lanes: int = 0
    steps: int = 0
    blocked_seconds: float = 0.0

    @property
    def id(self) -> str:
        return self.opening.id

    def acknowledge(self) -> None:
        """Sends one acknowledgement for all the chunks that were stored since the last."""
        if self.unacknowledged:
            self.peer.acknowledge(self.unacknowledged[-1], len(self.unacknowledged))
            self.unacknowledged.clear()


# Samplers


class SamplerPeer(Protocol):
    def has_room(self, most_batches: int) -> bool:
        """Says whether a batch may be sent, if at most this many may wait to leave the server.

        After a no, the broker is pumped again as soon as that may have changed.
        """

    def batch(self, number: int, batch: FlatBatch, oldest_version: int | None) -> None:
        """Sends a batch, or this sampler's slice of one."""

    def version(self, version: int) -> None:
        """Says the newest version of the policy that the table measures lag against."""

    def waiting(self, reason: str) -> None:
        """Answers a sampler that gives up waiting."""

    def ask_to_rewind(self) -> None:
        """Asks for the batches that the sampler has not used."""

    def report(self, stock: Mapping[str, Any] | None) -> None:
        """Sends a shard's stock and the status, if they are due. Each pump ends with this."""

    def end(self, error: Exception | None) -> None:
        """Ends the call."""


class Seat(NamedTuple):
    """A sampler's place in a group. One that samples alone is a group of one, with no name."""

    group: str = ""
    rank: int = 0
    world_size: int = 1


class SamplerOpening(NamedTuple):
    """What a sampler says as it connects: the message `SampleRequest.Open`."""

    table: str
    request: Request
    id: str
    call: int = 0
    used_through: int | None = None
    prefetch: int = DEFAULT_PREFETCH
    seat: Seat = Seat()
    in_parts: bool = False
    shares_memory: bool = False


@dataclass
class SentBatch:
    """A batch that is kept until its sampler says whether it has used it."""

    number: int
    reservation: Reservation
    whole_size: int  # This counts the slices of the rest of its group too.
    sent_at: float
    is_cleared: bool = False  # The table has been emptied since, so it must not go back.


@dataclass(eq=False, kw_only=True)
class SamplerSession:
    peer: SamplerPeer
    opening: SamplerOpening

    # Batches
    used: int  # It has acknowledged the batches up to this one.
    formed: int  # This is the last batch that has been formed for it.
    sent: deque[SentBatch] = field(default_factory=deque)
    orders: deque[Order] = field(default_factory=deque)  # These are for the batches after `formed`.
    is_asked_to_rewind: bool = False

    # What it wants
    published: int = 0  # The newest version that its client has published, if that publishes.
    wants_next: bool = False  # It has asked for the batch after `used`, even if it then gave up.
    is_waiting: bool = False
    gives_up: bool = False  # Its wait ends with the next pump.

    # For the status
    starved_seconds: float = 0.0  # This much of its present wait has been counted.
    round_trip: float = math.inf

    @property
    def request(self) -> Request:
        return self.opening.request

    @property
    def is_starving(self) -> bool:
        """Whether it is waiting for a batch that has yet to be formed."""
        return self.is_waiting and self.formed == self.used
