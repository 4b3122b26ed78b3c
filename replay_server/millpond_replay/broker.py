"""Moves chunks from writers into tables, and batches on to samplers.

One thread calls everything here, and `pump` after each call. Other threads may read counters.
"""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from millpond_core.arrays import Array
from millpond_core.batch import FlatBatch
from millpond_core.chunk import Chunk
from millpond_core.errors import (
    ChunkError,
    ConfigError,
    MillpondError,
    RunFinishedError,
    ServerUnavailableError,
    suggest,
)
from millpond_replay.episodes import Episodes
from millpond_replay.feed import Feed
from millpond_replay.leases import Leases
from millpond_replay.ledger import Ledger
from millpond_replay.paths.feed import PathFeed
from millpond_replay.paths.store import PathStore
from millpond_replay.records import (
    REMEMBERED_REFUSALS,
    Published,
    Records,
    Refusal,
    WriterRecord,
    remember,
)
from millpond_replay.sessions import (
    Offer,
    Opening,
    SamplerSession,
    Take,
    Want,
    WriterSession,
    log,
    on_failure,
)
from millpond_replay.settings import ServerSettings
from millpond_replay.store import Request, Store
from millpond_replay.windows.feed import WindowFeed

LONGEST_NAME, MOST_PREFETCHED = 100, 64


class Broker:
    def __init__(self, stores: Sequence[Store], settings: ServerSettings, ledger: Ledger) -> None:
        self.settings, self.ledger, self.records = settings, ledger, Records()
        self.feeds: dict[str, Feed] = {
            store.name: PathFeed(store, self.records)
            if isinstance(store, PathStore)
            else WindowFeed(store)
            for store in stores
        }
        self.writers: dict[str, WriterSession] = {}
        self.policies: dict[str, Published] = {}
        self.episodes = Episodes()
        self.finished = False
        self.waiting_writers: list[WriterSession] = []
        self._leases = Leases(self.feeds)
        self._with_chunks: list[WriterSession] = []
        self._waiting_samplers: list[Feed] = []
        self._pumped_at = time.monotonic()

    # Writers

    def open_writer(self, writer: WriterSession, opening: Opening) -> None:
        id, name, tables, policy, *_ = opening
        if not (0 < len(id) <= LONGEST_NAME and tables):
            raise ConfigError("a writer needs a UUID and at least one table")
        if len(name) > LONGEST_NAME or not name.isprintable():
            raise ConfigError(f"a writer's name may have up to {LONGEST_NAME} printable characters")
        feeds = [self._feed(table) for table in dict.fromkeys(tables)]
        paths = _paths_among(feeds)
        for store in (feed.store for feed in paths):
            settings = store.settings
            if settings.max_lag is not None and settings.policy != policy:
                raise ConfigError(
                    f'table "{store.name}" counts lag in versions of policy '
                    f'"{settings.policy}", but this writer follows "{policy}"'
                )
        if id in self.writers:
            self.end_writer(self.writers[id], ServerUnavailableError("it has connected again"))
        writer.id, writer.name, writer.policy = id, self._unused(name or "writer"), policy
        writer.tables = [feed.store.name for feed in feeds]
        writer.pacers = [feed.store.name for feed in paths] or writer.tables
        writer.resumes, writer.env_failures = opening.resumes, opening.env_failures
        record = self.records.writers.get(id) or WriterRecord()
        _, writer.record = self.records.away.pop(id, (0, record))
        if writer.record.tables != writer.tables:
            self._break_lanes(id, writer.record)
        writer.record.tables = writer.tables
        writer.answered = max(writer.record.last_stored, opening.answered)
        self.learn_of(policy, opening.version)
        self.writers[id] = writer
        for feed in feeds:
            feed.writers.append(writer)
        writer.peer.opened(writer.record, [feed.store for feed in feeds], self.records.lineage)

    def offer(self, writer: WriterSession, offer: Offer) -> None:
        if not 1 <= offer.sequence < 2**62:
            raise MillpondError("the sequence numbers of chunks count from 1")
        if not writer.pending:
            self._with_chunks.append(writer)
        writer.pending.append(offer)
        writer.heard_at = time.monotonic()

    def want_credit(self, writer: WriterSession, want: Want) -> None:
        if want.lanes < 1 or want.length < 1:
            raise ConfigError("credit is for at least one lane and one step")
        self.settings.check("max_lanes", want.lanes, "writer")
        writer.lanes, writer.heard_at = want.lanes, time.monotonic()
        self._leases.ask(writer, want)

    def leave(self, writer: WriterSession, for_good: bool = False) -> None:
        """Ends the writer once its chunks have their answers."""
        writer.leaving, writer.for_good = True, writer.for_good or for_good
        if not writer.pending:
            self.end_writer(writer, None)

    def end_writer(self, writer: WriterSession, error: Exception | None) -> None:
        writer.gone = True
        writer.acknowledge()
        if writer.pending:
            self._with_chunks.remove(writer)
            writer.pending.clear()
        self._leases.leave(writer)
        if writer.resumes and not writer.for_good:
            until = time.monotonic() + self.settings.writer_grace_seconds
            self.records.away[writer.id] = until, writer.record
        else:
            self._break_lanes(writer.id, writer.record)
        if writer.for_good:
            self.records.writers.pop(writer.id, None)
        for name in writer.tables:
            self.feeds[name].writers.remove(writer)
        self.writers.pop(writer.id, None)
        writer.peer.end(error)

    def await_writers(self, now: float) -> None:
        """After a restore, gives each writer that has open lanes its time to come back."""
        until, records = now + self.settings.writer_grace_seconds, self.records
        for id, record in records.writers.items():
            if record.running_returns is not None:
                records.away[id] = until, record
        for feed in self.feeds.values():
            for id in set(feed.store.open_writers()) - records.away.keys():  # type: ignore[assignment]
                feed.store.end_writer(id)

    def forget_writers(self, now: float) -> None:
        """Ends the lanes of those whose time to come back is up."""
        away = self.records.away
        while away and away[id := next(iter(away))][0] <= now:
            self._break_lanes(id, away.pop(id)[1])

    # Samplers

    def open_sampler(self, sampler: SamplerSession, table: str, request: Request) -> None:
        feed = self._feed(table)
        self._check_batch(feed.store, request)
        if len(sampler.id) > LONGEST_NAME:
            raise ConfigError("a sampler's id is a UUID")
        if sampler.prefetch > MOST_PREFETCHED:
            raise ConfigError(f"prefetch is at most {MOST_PREFETCHED}, not {sampler.prefetch}")
        for old in [each for each in feed.samplers if sampler.id and each.id == sampler.id]:
            feed.detach(old, ServerUnavailableError("it has connected again"))
        sampler.table, sampler.request = table, request
        feed.attach(sampler, self.records.last_taken.get(sampler.id, 0))

    def take(self, sampler: SamplerSession, batch_id: int, timeout: float) -> None:
        sampler.take, sampler.hungry = Take(batch_id, time.monotonic() + timeout), True

    def used(self, sampler: SamplerSession, waited: float) -> None:
        feed = self._windows(sampler.table)
        feed.use(sampler)
        feed.sampler_blocked_seconds += waited if 0 < waited < 3600 else 0

    def update(self, sampler: SamplerSession, keys: Array, priorities: Array) -> None:
        self._windows(sampler.table).store.update(keys, priorities)

    def top(self, table: str, request: Request) -> FlatBatch:
        store = self._windows(table).store
        self._check_batch(store, replace(request, size=min(request.size or 1, store.held or 1)))
        return store.top(request)

    def end_sampler(self, sampler: SamplerSession, error: Exception | None) -> None:
        if sampler.table:
            self.feeds[sampler.table].detach(sampler, error)
        else:
            sampler.gone = True
            sampler.peer.end(error)

    # The run

    def publish(self, name: str, weights: bytes, origin: str) -> int:
        """The newest policy, if it comes again from its origin, keeps its version."""
        newest = self.policies.get(name)
        if not (newest and origin and newest.origin == origin):
            self._hold(name, Published(self.ledger.next_version(name), weights, origin))
        return self.policies[name].version

    def learn_of(self, name: str, version: int) -> None:
        """A client has had this version, perhaps from an earlier server, and gets none lower."""
        if version >= 2**61:
            raise MillpondError(f"{version} is not a policy's version")
        if version > self.ledger.versions.get(name, 0):
            self.ledger.versions[name] = version
            if name in self.policies:
                self.restore_policy(name, self.policies[name])

    def restore_policy(self, name: str, policy: Published) -> None:
        """Under a new version, if a higher one than its own may have been given out."""
        if self.ledger.versions.setdefault(name, 0) > policy.version:
            policy = policy._replace(version=self.ledger.next_version(name))
        self.ledger.versions[name] = policy.version
        self._hold(name, policy)

    def finish(self) -> None:
        self.finished = True

    def end_calls(self) -> None:
        """As the server stops: batches that were sent ahead come back, and lanes stay open."""
        stopping = ServerUnavailableError("it is stopping")
        for writer in list(self.writers.values()):
            self.end_writer(writer, stopping)
        for feed in self.feeds.values():
            for sampler in list(feed.samplers):
                feed.detach(sampler, stopping)

    def pump(self) -> None:
        """Does all that can be done now."""
        now = time.monotonic()
        self._count_waiting(now)
        self._leases.reclaim(now)
        self.forget_writers(now)
        if self.finished:
            for writer in list(self.writers.values()):
                if writer.want:
                    writer.peer.finished()
                self._leases.leave(writer)
        while True:
            for feed in self.feeds.values():
                feed.serve(now, self.finished)
            if not self._answer_a_chunk(now):
                break
        for writer in self._with_chunks:
            writer.acknowledge()
        self._leases.grant(self.policies, now)
        self.waiting_writers = list({*self._leases.line, *self._with_chunks})
        self._waiting_samplers = [f for f in self.feeds.values() for s in f.samplers if s.take]

    def _hold(self, name: str, policy: Published) -> None:
        self.policies[name] = policy
        for feed in _paths_among(self.feeds.values()):
            if feed.store.settings.policy == name:
                feed.advance(policy.version)

    def _check_batch(self, store: Store, request: Request) -> None:
        self.settings.check("max_batch_size", request.size or 0, "batch")
        if store.spec and request.size:
            paths = store.spec.select(request.fields, store.name)
            steps = request.size * getattr(store.settings, "window", 1)
            size = steps * sum(store.spec.fields[path].nbytes for path in paths)
            self.settings.check("max_message_bytes", size, "batch")

    def _count_waiting(self, now: float) -> None:
        seconds, self._pumped_at = now - self._pumped_at, now
        for writer in self.waiting_writers:
            writer.blocked_seconds += seconds
            writer.heard_at = now
            for name in writer.pacers:
                self.feeds[name].writer_blocked_seconds += seconds
        for feed in self._waiting_samplers:
            feed.sampler_blocked_seconds += seconds

    def _answer_a_chunk(self, now: float) -> bool:
        """Writers take turns, and one that waits for room is not overtaken at its tables."""
        full: set[str] = set()
        for writer in self._with_chunks:
            if not self.finished and full.intersection(writer.pacers):
                continue
            with on_failure(partial(self.end_writer, writer)):
                if not self._answer(writer, now):
                    full.update(writer.pacers)
                    continue
            return True
        return False

    def _answer(self, writer: WriterSession, now: float) -> bool:
        (sequence, chunk, in_doubt), record = writer.pending[0], writer.record
        refusal = None
        try:
            if isinstance(chunk, ChunkError):
                raise chunk
            if not self._store(writer, sequence, chunk, in_doubt):
                return False
        except ChunkError as error:
            refusal = Refusal(sequence, str(error)[:2000], isinstance(error, RunFinishedError))
            record.refusals = [*record.refusals, refusal][-REMEMBERED_REFUSALS:]
            self._break_lanes(writer.id, record)
            log.warning("refused a chunk: %s", error)
            for name in writer.tables:
                self.feeds[name].refused_chunks += 1
        writer.pending.popleft()
        self._with_chunks.remove(writer)
        if writer.pending:
            self._with_chunks.append(writer)
        writer.answered = max(writer.answered, sequence)
        self._leases.spend(writer, chunk.length if isinstance(chunk, Chunk) else 0, now)
        if refusal is None:
            writer.unacknowledged.append(sequence)
        if refusal or not writer.pending:
            writer.acknowledge()
        if refusal:
            writer.peer.answer(sequence, refusal, 1)
        if writer.leaving:
            self.leave(writer)
        return True

    def _store(self, writer: WriterSession, sequence: int, chunk: Chunk, in_doubt: bool) -> bool:
        """Whether every table now has the chunk. If one lacks room, none has it."""
        record = writer.record
        if sequence <= record.last_stored:
            return True
        if sequence > record.last_stored + 1:
            self._break_lanes(writer.id, record)
        feeds = [self.feeds[name] for name in writer.tables]
        for feed in feeds:
            feed.store.check(writer.id, chunk)
        passed_over = _paths_among(feeds) if in_doubt else []
        feeds = [feed for feed in feeds if feed not in passed_over]
        if full := [f for f in feeds if f.store.name in writer.pacers and not f.has_room(chunk)]:
            if self.finished:
                raise RunFinishedError(
                    f'table "{full[0].store.name}" is full and the run has finished; '
                    "nothing was stored"
                )
            return False
        if any(feed.store.holds_back(chunk) for feed in feeds):
            return False
        for feed in feeds:
            feed.store.insert(writer.id, chunk)
        for path_feed in passed_over:
            path_feed.store.pass_over(writer.id, chunk)
        writer.lanes, writer.steps = chunk.lanes, writer.steps + chunk.steps
        if record.running_returns is None or len(record.running_returns) != chunk.lanes:
            from_the_start = sequence == 1 + len(record.refusals)
            record.running_returns = np.full(chunk.lanes, 0.0 if from_the_start else np.nan)
        self.episodes.add(chunk, record.running_returns)
        record.last_stored = sequence
        record.refusals = [each for each in record.refusals if each.sequence != sequence]
        remember(self.records.writers, writer.id, record)
        return True

    def _break_lanes(self, id: str, record: WriterRecord) -> None:
        """What this writer sends next does not follow from what it has sent."""
        record.running_returns = None
        for name in record.tables:
            self.feeds[name].store.end_writer(id)

    def _unused(self, name: str) -> str:
        taken = {writer.name for writer in self.writers.values()}
        choices = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
        return next(choice for choice in choices if choice not in taken)

    def _feed(self, name: str) -> Feed:
        if name not in self.feeds:
            raise ConfigError(f'this server has no table "{name}"{suggest(name, self.feeds)}')
        return self.feeds[name]

    def _windows(self, name: str) -> WindowFeed:
        if not isinstance(feed := self._feed(name), WindowFeed):
            raise ConfigError(f'table "{name}" serves paths, which have no priorities')
        return feed


def _paths_among(feeds: Iterable[Feed]) -> list[PathFeed]:
    return [feed for feed in feeds if isinstance(feed, PathFeed)]
