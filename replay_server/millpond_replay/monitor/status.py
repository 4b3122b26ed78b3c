"""The broker's counters and their recent rates, read without waiting for the table thread."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple

from millpond_core.proto import replay_pb2 as pb
from millpond_replay.flow.broker import Broker
from millpond_replay.flow.sessions import WriterSession
from millpond_replay.flow.table_thread import TableThread
from millpond_replay.run.run import Results
from millpond_replay.snapshots.snapshotter import Snapshotter

RECENT_SECONDS = 10

WAITS = 0.2
"""A side that is blocked for more than this share of its time could go faster."""

SLOW_LINK_SECONDS = 0.01
"""A link is slow if a round trip takes this long."""

SATURATED = 0.8
"""A table thread that is busy for more than this share of its time holds the others up."""


class _WriterCounts(NamedTuple):
    steps: int = 0
    blocked_seconds: float = 0.0


class _Moment(NamedTuple):
    at: float
    totals: pb.Status
    writers: dict[WriterSession, _WriterCounts]


class Monitor:
    """Works out rates by comparing the counters with those of ten seconds ago."""

    def __init__(
        self,
        broker: Broker,
        table_thread: TableThread,
        snapshotter: Snapshotter,
        in_flight_bytes: Callable[[], int],
    ) -> None:
        self._in_flight_bytes = in_flight_bytes
        self._broker = broker
        self._table_thread = table_thread
        self._snapshotter = snapshotter
        self._history = deque([self._now()], maxlen=RECENT_SECONDS)

    async def keep_history(self) -> None:
        """Calls `remember` once a second, until it is cancelled."""
        while True:
            await asyncio.sleep(1)
            self.remember()

    def remember(self) -> None:
        """Notes the counters as they are now."""
        self._history.append(self._now())

    def totals(self) -> pb.Status:
        """Returns the status without the fleet and the recent rates."""
        broker, snapshotter = self._broker, self._snapshotter
        run = broker.run
        saved_at = snapshotter.newest_at
        return pb.Status(
            tables={name: pb.Status.Table(**feed.status()) for name, feed in broker.feeds.items()},
            policy_versions={name: each.version for name, each in run.policies.newest().items()},
            actors=len(broker.writers.connected),
            waiting_actors=len(broker.writers.waiting),
            **_fields_of(run.results),
            by_policy=self._by_policy(),
            shard=str(run.shard),
            finished=run.has_finished,
            reserved_seeds=run.reserved_seeds,
            busy_seconds=self._table_thread.busy_seconds,
            in_flight_bytes=self._in_flight_bytes(),
            snapshots=snapshotter.taken,
            failed_snapshots=snapshotter.failed,
            snapshot_age_seconds=None if saved_at is None else max(time.time() - saved_at, 0.0),
        )

    def read(self) -> pb.Status:
        """Returns the whole status."""
        then = self._history[0]
        now = self._now()
        status = now.totals
        seconds = now.at - then.at
        status.busy_ratio = _share(status.busy_seconds - then.totals.busy_seconds, seconds)
        for writer in now.writers:
            status.fleet[writer.name].CopyFrom(_actor(writer, then, now))
        for name, table in status.tables.items():
            before = then.totals.tables[name]
            table.insert_rate = (table.inserted_steps - before.inserted_steps) / seconds
            table.sample_rate = (table.sampled_steps - before.sampled_steps) / seconds
            # A writer's waiting counts only at the tables that can make it wait.
            blocked_ratios = [
                status.fleet[writer.name].blocked_ratio if name in writer.pacers else 0.0
                for writer in now.writers
                if name in writer.tables
            ]
            table.writer_blocked_ratio = fmean(blocked_ratios or [0])
            waited = table.sampler_blocked_seconds - before.sampler_blocked_seconds
            table.sampler_blocked_ratio = _share(waited, seconds * max(table.samplers, 1))
            on_the_link = table.network_seconds - before.network_seconds
            network_ratio = _share(on_the_link, seconds * max(table.samplers, 1))
            table.bottleneck = bottleneck(status, table, len(blocked_ratios), network_ratio)
        return status

    def for_a_sampler(self, with_rates: bool) -> pb.Status:
        """Returns the status that a sampler follows. That of a shard has its last episodes."""
        status = self.read() if with_rates else self.totals()
        status.ClearField("fleet")
        if self._broker.run.shard.total > 1:
            status.recent_episodes.CopyFrom(self.recent_episodes())
        return status

    def recent_episodes(self) -> pb.Status.RecentEpisodes:
        episodes = self._broker.run.results.episodes
        # They are copied first, because the table thread adds to them.
        returns, lengths = episodes.recent_returns.copy(), episodes.recent_lengths.copy()
        return pb.Status.RecentEpisodes(returns=returns, lengths=lengths)

    def _by_policy(self) -> dict[str, pb.Status.Results]:
        results = self._broker.run.results_by_policy.copy()
        if len(results) < 2:
            return {}
        writers = self._broker.writers.connected.copy().values()
        actors = Counter(writer.opening.policy for writer in writers)
        return {
            name: pb.Status.Results(actors=actors[name], **_fields_of(each))
            for name, each in results.items()
        }

    def _now(self) -> _Moment:
        writers = self._broker.writers.connected.copy().values()
        counts = {writer: _WriterCounts(writer.steps, writer.blocked_seconds) for writer in writers}
        return _Moment(self._broker.clock(), self.totals(), counts)


def bottleneck(
    status: pb.Status, table: pb.Status.Table, writers: int, network_ratio: float = 0.0
) -> str:
    """Names the side of a table that the other side waits for.

    `network_ratio` is the share of their time that samplers wait for batches on their way.
    """
    if status.finished or not (writers or table.samplers):
        return "none"
    is_far = table.round_trip_seconds >= SLOW_LINK_SECONDS and not table.shared_memory_samplers
    if network_ratio > WAITS and is_far:
        return "network"
    writers_wait = writers and table.writer_blocked_ratio > WAITS
    samplers_wait = table.sampler_blocked_ratio > WAITS
    if not table.samplers or (writers_wait and not samplers_wait):
        return "learner"
    if status.busy_ratio > SATURATED:
        return "server"
    if not writers or (samplers_wait and not writers_wait):
        return "actors"
    return "credit" if writers_wait else "none"


def _fields_of(results: Results) -> dict[str, Any]:
    episodes = results.episodes
    return {
        "episodes": episodes.count,
        "mean_return": episodes.mean_return,
        "mean_length": episodes.mean_length,
        "info": results.logged.means,
    }


def _share(part: float, whole: float) -> float:
    return min(max(part / whole, 0.0), 1.0)


def _actor(writer: WriterSession, then: _Moment, now: _Moment) -> pb.Status.Actor:
    counts = now.writers[writer]
    before = then.writers.get(writer, _WriterCounts())
    seconds = now.at - max(then.at, writer.opened_at)
    waiting_for = ""
    if writer.pending:
        waiting_for = "room"
    elif writer.credit_request:
        waiting_for = "credit"
    return pb.Status.Actor(
        host=writer.opening.host,
        shared_memory=writer.opening.shares_memory,
        tables=writer.tables,
        lanes=writer.lanes,
        steps=counts.steps,
        env_failures=writer.opening.env_failures,
        policy_version=writer.version_sent,
        waiting_for=waiting_for,
        blocked_seconds=counts.blocked_seconds,
        silent_seconds=max(now.at - writer.heard_at, 0.0),
        step_rate=(counts.steps - before.steps) / seconds,
        blocked_ratio=_share(counts.blocked_seconds - before.blocked_seconds, seconds),
    )
