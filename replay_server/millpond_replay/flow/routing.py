"""Stores a writer's chunk in all of its tables or in none, and never twice."""

import numpy as np

from millpond_core.data.chunk import Chunk
from millpond_core.errors import ChunkError, RunFinishedError
from millpond_replay.flow.feeds import Feeds
from millpond_replay.flow.records import Records, WriterRecord
from millpond_replay.flow.sessions import Offer, WriterSession
from millpond_replay.run.episodes import ended_episodes
from millpond_replay.run.run import Run
from millpond_replay.tables.draw_store import check_priorities_are_wanted


class Router:
    """Puts chunks into tables, and keeps each writer's record of what has been stored."""

    def __init__(self, feeds: Feeds, run: Run, records: Records) -> None:
        self._feeds = feeds
        self._run = run
        self._records = records

    def deliver(self, writer: WriterSession, offer: Offer, now: float) -> bool:
        """Says whether every table now has the chunk. If one lacks room, none has it.

        Raises:
            ChunkError: A table will never take the chunk.
        """
        chunk = offer.chunk
        if isinstance(chunk, ChunkError):
            raise chunk
        if offer.sequence <= writer.record.last_stored:
            return True
        if offer.sequence > writer.record.last_stored + 1:
            self.end_lanes(writer.id, writer.record)
        stores = [self._feeds[name].store for name in writer.tables]
        queues = self._feeds.queue_stores(writer.tables)
        check_priorities_are_wanted(chunk, stores)
        for store in stores:
            store.check(writer.id, chunk)
        # A chunk in doubt may have been served by an earlier server, so the queues pass it over.
        # They alone set a writer's pace, so it then needs no room.
        passing = queues if offer.in_doubt else []
        if not passing:
            for queue in queues:
                queue.check_version(chunk.version, self._run.policies.highest_version)
            if not self._have_room(writer, chunk):
                return False
        draws = self._feeds.draw_stores(writer.tables)
        if any(store.would_spoil_snapshot(chunk, now) for store in draws):
            return False
        for queue in passing:
            queue.pass_over(writer.id, chunk)
        for store in stores:
            if store not in passing:
                store.insert(writer.id, chunk)
        self._record(writer, offer, chunk)
        return True

    def end_lanes(self, id: str, record: WriterRecord) -> None:
        """Keeps what a writer sends next from being joined to what it has sent."""
        record.running_returns = None
        for name in record.tables:
            self._feeds[name].store.end_writer(id)

    def _have_room(self, writer: WriterSession, chunk: Chunk) -> bool:
        full = [name for name in writer.pacers if not self._feeds[name].has_room(chunk)]
        if full and self._run.info.finished:
            raise RunFinishedError(
                f'table "{full[0]}" is full and the run has finished; nothing was stored'
            )
        return not full

    def _record(self, writer: WriterSession, offer: Offer, chunk: Chunk) -> None:
        record, sequence = writer.record, offer.sequence
        writer.lanes = chunk.lanes
        writer.steps += chunk.steps
        if record.running_returns is None or len(record.running_returns) != chunk.lanes:
            # After a gap, the rewards that the open episodes have had so far are unknown.
            is_first_stored = sequence == 1 + len(record.refusals)
            record.running_returns = np.full(chunk.lanes, 0.0 if is_first_stored else np.nan)
            record.running_lengths = record.running_returns.copy()
        if record.running_lengths is None:  # A snapshot does not have them.
            record.running_lengths = np.full(chunk.lanes, np.nan)
        episodes = ended_episodes(chunk, record.running_returns, record.running_lengths)
        self._run.add_results(writer.opening.policy, episodes, offer.logged)
        record.last_stored = sequence
        if record.refusals:
            record.refusals = [each for each in record.refusals if each.sequence != sequence]
        self._records.remember_writer(writer.id, record)
