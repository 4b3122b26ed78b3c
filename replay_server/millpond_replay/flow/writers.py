"""A server's writers: their calls from start to end, and the turns that their chunks take."""

import itertools
from functools import partial
from typing import NamedTuple

from millpond_core.data.chunk import Chunk
from millpond_core.errors import (
    ChunkError,
    ConfigError,
    MillpondError,
    RunFinishedError,
    ServerUnavailableError,
    escaped,
)
from millpond_replay.flow.feeds import Feeds
from millpond_replay.flow.leases import Leases
from millpond_replay.flow.records import Records, Refusal, WriterRecord
from millpond_replay.flow.routing import Router
from millpond_replay.flow.sessions import (
    LONGEST_NAME,
    Clock,
    CreditRequest,
    Offer,
    WriterOpening,
    WriterPeer,
    WriterSession,
    log,
    on_failure,
)
from millpond_replay.run.run import Run
from millpond_replay.settings import ServerSettings

_LONGEST_REASON = 2000

# Counting who waits walks all of them. So in a wide fleet it is done only this often, for each
# writer beyond the first few, and the waiting times are then a sample.
_SECONDS_BETWEEN_COUNTS = 1e-4
_WRITERS_COUNTED_EXACTLY = 16


class _Absence(NamedTuple):
    """A writer that has lost its call, and until when its lanes are kept open for it."""

    until: float
    record: WriterRecord


class Writers:
    """Its first methods take what a writer says, and the `Broker` calls the others.

    Attributes:
        connected: The session of each open call, by the writer's id.
        full_tables: The tables at which a chunk is waiting for room, once none can be answered.
        waiting: The writers that were waiting for credit or room when they were last counted.
    """

    def __init__(
        self, feeds: Feeds, run: Run, records: Records, settings: ServerSettings, clock: Clock
    ) -> None:
        self.connected: dict[str, WriterSession] = {}
        self.waiting: list[WriterSession] = []
        self.full_tables: set[str] = set()
        self._feeds = feeds
        self._run = run
        self._records = records
        self._settings = settings
        self._clock = clock
        self._counted_at = clock()
        self._has_just_counted = True
        self._leases = Leases(feeds, run.policies)
        self._router = Router(feeds, run, records)
        self._with_chunks: list[WriterSession] = []  # The one whose turn it is comes first.
        self._owed_acknowledgements: set[WriterSession] = set()
        self._absent: dict[str, _Absence] = {}  # The one whose time is up soonest comes first.

    # What a writer says

    def open(self, peer: WriterPeer, opening: WriterOpening) -> WriterSession:
        """Starts a session, which goes on with the lanes of the last one that had its id."""
        if not (0 < len(opening.id) <= LONGEST_NAME and opening.tables):
            raise ConfigError("a writer needs a UUID and at least one table")
        if len(opening.name) > LONGEST_NAME or not opening.name.isprintable():
            raise ConfigError(f"a writer's name may have up to {LONGEST_NAME} printable characters")
        tables = list(dict.fromkeys(opening.tables))
        feeds = [self._feeds[name] for name in tables]
        queues = self._feeds.queue_stores(tables)
        for store in queues:
            store.check_policy(opening.policy)
        self._run.policies.learn_of(opening.policy, opening.version)
        if opening.version or opening.answered:  # Only a writer that is reconnecting has these.
            self._run.note_old_client()
        if opening.id in self.connected:
            self.end(self.connected[opening.id], ServerUnavailableError("it has connected again"))

        record = self._resume_record(opening.id, tables)
        writer = WriterSession(
            peer=peer,
            opening=opening,
            record=record,
            name=self._unused_name(opening.name or "writer"),
            tables=tables,
            # A table that serves each step once sets the pace. The others take what comes.
            pacers=[store.name for store in queues] or tables,
            answered=max(record.last_stored, opening.answered),
            opened_at=self._clock(),
            heard_at=self._clock(),
        )
        self.connected[writer.id] = writer
        for feed in feeds:
            feed.writers.append(writer)
        return writer

    def offer(self, writer: WriterSession, offer: Offer) -> None:
        """Queues a chunk, to be stored or refused when its turn comes."""
        if not 1 <= offer.sequence < 2**62:
            raise MillpondError("the sequence numbers of chunks count from 1")
        if not writer.pending:
            self._with_chunks.append(writer)
        writer.pending.append(offer)
        writer.heard_at = self._clock()

    def ask_for_credit(self, writer: WriterSession, request: CreditRequest) -> None:
        if request.lanes < 1:
            raise ConfigError("credit is for at least one lane")
        self._settings.check("max_lanes", request.lanes, "writer")
        writer.lanes = request.lanes
        writer.heard_at = self._clock()
        self._leases.ask(writer, request)

    def leave(self, writer: WriterSession, for_good: bool = False) -> None:
        """Ends the session once its chunks have their answers."""
        writer.leaving = True
        writer.for_good |= for_good
        if not writer.pending:
            self.end(writer, None)

    def end(self, writer: WriterSession, error: Exception | None) -> None:
        """Ends the session now. A writer that may come back keeps its lanes for a while."""
        writer.acknowledge()
        if writer.pending:
            self._with_chunks.remove(writer)
            writer.pending.clear()
        self._leases.leave(writer)
        if writer.opening.resumes and not writer.for_good:
            self._expect_back(writer.id, writer.record)
        else:
            self._router.end_lanes(writer.id, writer.record)
        if writer.for_good:
            self._records.writers.pop(writer.id, None)
        for name in writer.tables:
            self._feeds[name].writers.remove(writer)
        del self.connected[writer.id]
        writer.peer.end(error)

    # What the broker asks

    def expire(self, now: float) -> None:
        """Ends the leases, and the lanes of absent writers, whose time is up."""
        self._leases.reclaim(now)
        while self._absent:
            id, absence = next(iter(self._absent.items()))
            if absence.until > now:
                break
            del self._absent[id]
            self._router.end_lanes(id, absence.record)

    def stop_credit(self) -> None:
        """Tells those that wait for credit that the run has finished, and ends all leases."""
        for writer in self.connected.values():
            if writer.credit_request:
                writer.peer.finished()
            self._leases.leave(writer)

    def answer_one_chunk(self, now: float) -> bool:
        """Stores or refuses a chunk, and says whether there was one that did not have to wait.

        Writers take turns, and one that waits for room is not overtaken at its tables.
        """
        full: set[str] = set()
        for writer in self._with_chunks:
            if len(full) == len(self._feeds) and not self._run.info.finished:
                break
            if full.intersection(writer.pacers) and not self._run.info.finished:
                continue
            with on_failure(partial(self.end, writer)):
                if not self._answer(writer, now):
                    full.update(writer.pacers)
                    continue
            return True
        self.full_tables = full
        return False

    def settle(self, now: float) -> None:
        """Sends the acknowledgements that are due, and grants what credit there is."""
        while self._owed_acknowledgements:
            self._owed_acknowledgements.pop().acknowledge()
        self._leases.grant(now)
        if self._has_just_counted:
            self.waiting = list({*self._leases.line, *self._with_chunks})

    def count_waiting(self, now: float) -> None:
        """Adds the time since the last count to the counters of those that were waiting."""
        seconds = now - self._counted_at
        beyond_the_first = len(self.connected) - _WRITERS_COUNTED_EXACTLY
        self._has_just_counted = seconds >= beyond_the_first * _SECONDS_BETWEEN_COUNTS
        if not self._has_just_counted:
            return
        self._counted_at = now
        for writer in self.waiting:
            writer.blocked_seconds += seconds
            writer.heard_at = now
            for name in writer.pacers:
                self._feeds[name].writer_blocked_seconds += seconds

    def expect_restored(self) -> None:
        """Gives each writer whose lanes were open in a snapshot its time to come back."""
        for id, record in self._records.writers.items():
            if record.running_returns is not None:
                self._expect_back(id, record)
        for feed in self._feeds.values():
            for unknown in [id for id in feed.store.open_writers() if id not in self._absent]:
                feed.store.end_writer(unknown)

    # Helpers

    def _answer(self, writer: WriterSession, now: float) -> bool:
        """Stores or refuses the writer's first chunk, or returns False if it has to wait."""
        offer = writer.pending[0]
        refusal = None
        try:
            if not self._router.deliver(writer, offer, now):
                return False
        except ChunkError as error:
            refusal = self._record_refusal(writer, offer.sequence, error)
        writer.pending.popleft()
        self._with_chunks.remove(writer)
        if writer.pending:
            self._with_chunks.append(writer)
        writer.answered = max(writer.answered, offer.sequence)
        self._leases.spend(writer, offer.chunk.length if isinstance(offer.chunk, Chunk) else 0, now)
        if refusal:
            writer.acknowledge()  # Answers go in order, so those of earlier chunks come first.
            writer.peer.refuse(refusal)
        else:
            writer.unacknowledged.append(offer.sequence)
            if writer.pending:
                self._owed_acknowledgements.add(writer)
            else:
                writer.acknowledge()
        if writer.leaving:
            self.leave(writer)
        return True

    def _record_refusal(self, writer: WriterSession, sequence: int, error: ChunkError) -> Refusal:
        log.warning("refused a chunk: %s", escaped(str(error)))
        reason = str(error)[:_LONGEST_REASON]
        refusal = Refusal(sequence, reason, run_finished=isinstance(error, RunFinishedError))
        writer.record.add_refusal(refusal)
        self._router.end_lanes(writer.id, writer.record)
        for name in writer.tables:
            self._feeds[name].refused_chunks += 1
        return refusal

    def _resume_record(self, id: str, tables: list[str]) -> WriterRecord:
        absence = self._absent.pop(id, None)
        record = absence.record if absence else self._records.writers.get(id, WriterRecord())
        if record.tables != tables:
            self._router.end_lanes(id, record)
            record.tables = tables
        return record

    def _expect_back(self, id: str, record: WriterRecord) -> None:
        self._absent[id] = _Absence(self._clock() + self._settings.writer_grace_seconds, record)

    def _unused_name(self, name: str) -> str:
        taken = {writer.name for writer in self.connected.values()}
        choices = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
        return next(choice for choice in choices if choice not in taken)
