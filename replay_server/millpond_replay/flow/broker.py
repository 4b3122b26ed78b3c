"""Moves chunks from writers into tables, and batches on to samplers."""

import math
import time
from collections.abc import Sequence

from millpond_core.errors import ServerUnavailableError
from millpond_replay.flow.feeds import Feeds
from millpond_replay.flow.records import Records
from millpond_replay.flow.samplers import Samplers
from millpond_replay.flow.sessions import Clock, SamplerSession
from millpond_replay.flow.writers import Writers
from millpond_replay.run.run import Run
from millpond_replay.settings import ServerSettings
from millpond_replay.tables.store import Store


class Broker:
    """All the flow control of a server. It has no thread, socket or clock of its own.

    What clients say is only noted, by `writers`, `samplers` and `run`. Then `pump` acts on it:

    ```
    writer = broker.writers.open(peer, opening)
    broker.writers.offer(writer, offer)
    broker.pump()  # stores the chunk, and calls peer.acknowledge
    ```

    One thread makes all these calls. Other threads may read counters.
    """

    def __init__(
        self,
        stores: Sequence[Store],
        run: Run,
        settings: ServerSettings,
        clock: Clock = time.monotonic,
    ) -> None:
        self.run = run
        self.settings = settings
        self.clock = clock
        self.records = Records()
        self.feeds = Feeds(stores, settings, clock)
        self.writers = Writers(self.feeds, run, self.records, settings, clock)
        self.samplers = Samplers(self.feeds, run, settings, clock)
        self._starving: list[SamplerSession] = []
        self._pumped_at = clock()
        run.subscribe(self._tell_tables_the_versions)

    def pump(self) -> bool:
        """Does what can be done now. Returns whether it put draws off, to give writers a turn."""
        now = self.clock()
        finished = self.run.info.finished
        self._count_waiting(now)
        self.writers.expire(now)
        if finished:
            self.writers.stop_credit()
        # A draw may make room for a chunk, and a chunk that comes may fill a batch.
        serving = list(self.feeds.values())
        while True:
            for feed in serving:
                feed.serve(finished, is_full=False)
            serving = [feed for feed in serving if not feed.ran_out_of_time]
            if not self.writers.answer_one_chunk(now):
                break
        for feed in serving:
            if feed.store.name in self.writers.full_tables:
                feed.serve(finished, is_full=True)
        self.writers.settle(now)
        for feed in self.feeds.values():
            feed.settle(now, finished)
        self._starving = [s for feed in self.feeds.values() for s in feed.samplers if s.is_starving]
        return len(serving) < len(self.feeds)

    def stop_serving(self) -> bool:
        """Asks for the batches that have been sent ahead. Says whether all have come back."""
        are_settled = [feed.stop_serving() for feed in self.feeds.values()]
        return all(are_settled)

    def end_calls(self) -> None:
        """Ends every call as the server stops. Lanes stay open, and unused batches in doubt."""
        stopping = ServerUnavailableError("it is stopping")
        for writer in list(self.writers.connected.values()):
            self.writers.end(writer, stopping)
        for feed in self.feeds.values():
            for sampler in feed.samplers:
                feed.detach(sampler, stopping)

    def end_lanes(self) -> None:
        """Gives up on every absent writer, so that the tables can be used without the server."""
        self.writers.expire(math.inf)

    def _tell_tables_the_versions(self) -> None:
        for name, policy in self.run.policies.newest().items():
            for feed in self.feeds.queues.values():
                feed.note_version(name, policy.version)

    def _count_waiting(self, now: float) -> None:
        seconds = now - self._pumped_at
        self._pumped_at = now
        self.writers.count_waiting(now)
        for sampler in self._starving:
            sampler.starved_seconds += seconds
            self.feeds[sampler.opening.table].sampler_blocked_seconds += seconds
