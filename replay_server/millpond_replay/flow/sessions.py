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
from typing import NamedTuple, Protocol, TypeAlias

from millpond_core.data.batch import FlatBatch
from millpond_core.data.chunk import Chunk
from millpond_core.data.compression import Choice
from millpond_core.errors import ChunkError, MillpondError
from millpond_core.system.run_info import Total
from millpond_core.system.settings import DEFAULT_PREFETCH, MAIN
from millpond_replay.flow.records import Refusal, WriterRecord
from millpond_replay.tables.store import Request, Reservation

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

    def batch(self, batch_id: int, batch: FlatBatch, compress: Choice) -> None:
        """Sends a batch ahead of need."""

    def uses_on_their_way(self) -> int:
        """Lets no more reports of a use be sent, and counts those that have yet to be handled."""

    def recall(self) -> None:
        """Takes back every batch that was sent and not taken."""

    def taken(self) -> None:
        """Answers a take: the batch is now the sampler's."""

    def granted(self, batch_id: int, turn: int = 0) -> None:
        """Says that the oldest batch which could be recalled is now the sampler's, to use later.

        Only a group gives a `turn`.
        """

    def again(self) -> None:
        """Answers a take: the sampler's oldest batch has changed, and it should take that one."""

    def starved(self, reason: str) -> None:
        """Answers a take: its timeout has passed."""

    def end(self, error: Exception | None) -> None:
        """Ends the call."""


class Seat(NamedTuple):
    """A sampler's place in a group."""

    group: str
    rank: int
    world_size: int
    last_turn: int = 0


class SamplerOpening(NamedTuple):
    """What a sampler says as it connects: the message `SampleRequest.Open`."""

    table: str
    request: Request
    id: str = ""
    last_batch: int = 0
    prefetch: int = DEFAULT_PREFETCH
    seat: Seat | None = None
    runs_ahead: bool = False
    round_trip: float = 0.0
    shares_memory: bool = False

    @property
    def may_claim(self) -> bool:
        return self.shares_memory and not (self.seat or self.runs_ahead)


class SentBatch(NamedTuple):
    id: int
    reservation: Reservation


class Take(NamedTuple):
    """A sampler's request to use the batch of this id, which waits for its answer."""

    batch_id: int
    deadline: float


@dataclass(eq=False, kw_only=True)
class SamplerSession:
    peer: SamplerPeer
    opening: SamplerOpening
    last_batch: int  # The id of the last batch that was sent.
    prefetched: deque[SentBatch] = field(default_factory=deque)
    granted: int = 0  # This many of those, the oldest, are the sampler's and cannot be recalled.
    last_claim: int = 0  # It wants the batches up to this id granted ahead of their turns.
    # These are the versions that its uses have named, and whose publishes have yet to arrive.
    early_uses: deque[int] = field(default_factory=deque)
    last_turn: int = 0  # For a member of a group, the highest turn that it has been granted.
    take: Take | None = None
    congested: bool = False  # It wants a batch, but too much is waiting to leave the server.
    has_had_a_batch: bool = False
    hungry: bool = False  # It has asked since it last got a batch, even if it then timed out.
    protected_until: float = -math.inf  # Until then, no other sampler gets its batches.

    @property
    def request(self) -> Request:
        return self.opening.request

    @property
    def next_batch(self) -> SentBatch | None:
        """The oldest batch that has been sent, and that is not yet the sampler's."""
        return self.prefetched[self.granted] if len(self.prefetched) > self.granted else None

    @property
    def can_prefetch(self) -> bool:
        return len(self.prefetched) < self.opening.prefetch
