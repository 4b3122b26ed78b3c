"""Moves chunks from writers into tables, and batches on to samplers.

One thread calls everything here, and `pump` after each call. Other threads may read counters.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from millpond_core.arrays import Array
from millpond_core.batch import FlatBatch
from millpond_core.chunk import Chunk
from millpond_core.errors import ChunkError, ConfigError, MillpondError, RunFinishedError, suggest
from millpond_replay.episodes import Episodes
from millpond_replay.feed import Feed
from millpond_replay.leases import Leases
from millpond_replay.paths.feed import PathFeed
from millpond_replay.paths.store import PathStore
from millpond_replay.sessions import SamplerSession, Take, Want, WriterSession, log, on_failure
from millpond_replay.store import Request, Store
from millpond_replay.windows.feed import WindowFeed

REMEMBERED_WRITERS = 100_000
LONGEST_NAME = 100


class Broker:
    def __init__(self, stores: Sequence[Store]) -> None:
        self.feeds: dict[str, Feed] = {
            store.name: PathFeed(store) if isinstance(store, PathStore) else WindowFeed(store)
            for store in stores
        }
        self.writers: dict[str, WriterSession] = {}
        self.policies: dict[str, tuple[int, bytes]] = {}
        self.episodes = Episodes()
        self.finished = False
        self.waiting_writers: list[WriterSession] = []
        self._leases = Leases(self.feeds)
        self._last_stored: OrderedDict[str, int] = OrderedDict()
        self._with_chunks: list[WriterSession] = []
        self._waiting_samplers: list[Feed] = []
        self._pumped_at = time.monotonic()

    # Writers

    def open_writer(
        self, writer: WriterSession, id: str, name: str, tables: list[str], policy: str
    ) -> None:
        if not id or not tables:
            raise ConfigError("a writer needs an id and at least one table")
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
            self.end_writer(self.writers[id], MillpondError("this writer has connected again"))
        writer.id, writer.name, writer.policy = id, self._unused(name or "writer"), policy
        writer.tables = [feed.store.name for feed in feeds]
        writer.pacers = [feed.store.name for feed in paths] or writer.tables
        writer.answered = self._last_stored.get(id, 0)
        self.writers[id] = writer
        for feed in feeds:
            feed.writers.append(writer)
        specs = {feed.store.name: feed.store.spec for feed in feeds if feed.store.spec}
        writer.peer.opened(writer.answered, specs)

    def offer(self, writer: WriterSession, sequence: int, chunk: Chunk | ChunkError) -> None:
        if sequence < 1:
            raise MillpondError("the sequence numbers of chunks count from 1")
        if not writer.pending:
            self._with_chunks.append(writer)
        writer.pending.append((sequence, chunk))
        writer.heard_at = time.monotonic()

    def want_credit(self, writer: WriterSession, want: Want) -> None:
        if want.lanes < 1 or want.length < 1:
            raise ConfigError("credit is for at least one lane and one step")
        writer.lanes, writer.heard_at = want.lanes, time.monotonic()
        self._leases.ask(writer, want)

    def leave(self, writer: WriterSession) -> None:
        """Ends the writer once its chunks have their answers."""
        writer.leaving = True
        if not writer.pending:
            self.end_writer(writer, None)

    def end_writer(self, writer: WriterSession, error: Exception | None) -> None:
        writer.gone = True
        if writer.pending:
            self._with_chunks.remove(writer)
            writer.pending.clear()
        self._leases.leave(writer)
        self._break_lanes(writer)
        for name in writer.tables:
            self.feeds[name].writers.remove(writer)
        self.writers.pop(writer.id, None)
        writer.peer.end(error)

    # Samplers

    def open_sampler(self, sampler: SamplerSession, table: str, request: Request) -> None:
        feed = self._feed(table)
        sampler.table, sampler.request = table, request
        feed.attach(sampler)

    def take(self, sampler: SamplerSession, batch_id: int, timeout: float) -> None:
        sampler.take, sampler.hungry = Take(batch_id, time.monotonic() + timeout), True

    def used(self, sampler: SamplerSession) -> None:
        self._windows(sampler.table).use(sampler)

    def update(self, sampler: SamplerSession, keys: Array, priorities: Array) -> None:
        self._windows(sampler.table).store.update(keys, priorities)

    def top(self, table: str, request: Request) -> FlatBatch:
        return self._windows(table).store.top(request)

    def end_sampler(self, sampler: SamplerSession, error: Exception | None) -> None:
        if sampler.table:
            self.feeds[sampler.table].detach(sampler, error)
        else:
            sampler.gone = True
            sampler.peer.end(error)

    # The run

    def publish(self, name: str, weights: bytes) -> int:
        version = self.policies.get(name, (0, b""))[0] + 1
        self.policies[name] = version, weights
        for feed in _paths_among(self.feeds.values()):
            if feed.store.settings.policy == name:
                feed.advance(version)
        return version

    def finish(self) -> None:
        self.finished = True

    def pump(self) -> None:
        """Does all that can be done now."""
        now = time.monotonic()
        self._count_waiting(now)
        self._leases.reclaim(now)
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
        self._leases.grant(self.policies, now)
        self.waiting_writers = list({*self._leases.line, *self._with_chunks})
        self._waiting_samplers = [f for f in self.feeds.values() for s in f.samplers if s.take]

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
        sequence, chunk = writer.pending[0]
        refusal = None
        try:
            if isinstance(chunk, ChunkError):
                raise chunk
            if not self._store(writer, sequence, chunk):
                return False
        except ChunkError as error:
            refusal = error
            self._break_lanes(writer)
            log.warning("refused a chunk: %s", error)
            for name in writer.tables:
                self.feeds[name].refused_chunks += 1
        writer.pending.popleft()
        self._with_chunks.remove(writer)
        if writer.pending:
            self._with_chunks.append(writer)
        writer.answered = max(writer.answered, sequence)
        self._leases.spend(writer, chunk.length if isinstance(chunk, Chunk) else 0, now)
        writer.peer.answer(sequence, refusal)
        if writer.leaving:
            self.leave(writer)
        return True

    def _store(self, writer: WriterSession, sequence: int, chunk: Chunk) -> bool:
        """Whether every table now has the chunk. If one lacks room, none has it."""
        last = self._last_stored.get(writer.id, 0)
        if sequence <= last:
            return True
        if sequence > last + 1:
            self._break_lanes(writer)
        feeds = [self.feeds[name] for name in writer.tables]
        for feed in feeds:
            feed.store.check(writer, chunk)
        if full := [name for name in writer.pacers if not self.feeds[name].has_room(chunk)]:
            if self.finished:
                raise RunFinishedError(
                    f'table "{full[0]}" is full and the run has finished; nothing was stored'
                )
            return False
        for feed in feeds:
            feed.store.insert(writer, chunk)
        writer.lanes, writer.steps = chunk.lanes, writer.steps + chunk.steps
        if writer.running_returns is None:
            writer.running_returns = np.zeros(chunk.lanes)
        self.episodes.add(chunk, writer.running_returns)
        self._last_stored[writer.id] = sequence
        self._last_stored.move_to_end(writer.id)
        if len(self._last_stored) > REMEMBERED_WRITERS:
            self._last_stored.popitem(last=False)
        return True

    def _break_lanes(self, writer: WriterSession) -> None:
        """What this writer sends next does not follow from what it has sent."""
        writer.running_returns = None
        for name in writer.tables:
            self.feeds[name].store.end_writer(writer)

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
