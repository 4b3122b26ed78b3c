"""The broker's counters and their recent rates, read without waiting for the table thread."""

import asyncio
import time
from collections import deque
from statistics import fmean
from typing import NamedTuple

from millpond_core.proto import replay_pb2 as pb
from millpond_replay.broker import Broker
from millpond_replay.sessions import WriterSession
from millpond_replay.snapshots.taker import Taker
from millpond_replay.worker import Worker

RECENT_SECONDS = 10
WAITS = 0.2
"""A side that is blocked for more than this share of its time could go faster."""
SATURATED = 0.8


class _Moment(NamedTuple):
    at: float
    totals: pb.Status
    writers: dict[WriterSession, tuple[int, float]]  # steps and blocked seconds


class Monitor:
    def __init__(self, broker: Broker, worker: Worker, taker: Taker) -> None:
        self._broker, self._worker, self._taker = broker, worker, taker
        self._history = deque([self._now()], maxlen=RECENT_SECONDS)

    async def keep_history(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.remember()

    def remember(self) -> None:
        self._history.append(self._now())

    def totals(self) -> pb.Status:
        broker, taker = self._broker, self._taker
        return pb.Status(
            tables={name: pb.Status.Table(**feed.figures()) for name, feed in broker.feeds.items()},
            policy_versions={name: newest[0] for name, newest in broker.policies.copy().items()},
            actors=len(broker.writers),
            waiting_actors=len(broker.waiting_writers),
            episodes=broker.episodes.count,
            mean_return=broker.episodes.mean_return,
            finished=broker.finished,
            busy_seconds=self._worker.busy_seconds,
            snapshots=taker.taken,
            failed_snapshots=taker.failed,
            snapshot_age_seconds=taker.newest_at and max(time.time() - taker.newest_at, 0.0),
            reserved_seeds=broker.ledger.seeds,
        )

    def read(self) -> pb.Status:
        then, now = self._history[0], self._now()
        status, seconds = now.totals, now.at - then.at
        status.busy_ratio = _share(status.busy_seconds - then.totals.busy_seconds, seconds)
        for writer in now.writers:
            status.fleet[writer.name].CopyFrom(_actor(writer, then, now))
        for name, table in status.tables.items():
            before = then.totals.tables[name]
            table.insert_rate = (table.inserted_steps - before.inserted_steps) / seconds
            table.sample_rate = (table.sampled_steps - before.sampled_steps) / seconds
            writers = [writer for writer in now.writers if name in writer.tables]
            blocked = [status.fleet[w.name].blocked_ratio * (name in w.pacers) for w in writers]
            table.writer_blocked_ratio = fmean(blocked or [0])
            waited = table.sampler_blocked_seconds - before.sampler_blocked_seconds
            table.sampler_blocked_ratio = _share(waited, seconds * max(table.samplers, 1))
            table.bottleneck = bottleneck(status, table, len(writers))
        return status

    def _now(self) -> _Moment:
        writers = self._broker.writers.copy().values()
        counts = {writer: (writer.steps, writer.blocked_seconds) for writer in writers}
        return _Moment(time.monotonic(), self.totals(), counts)


def bottleneck(status: pb.Status, table: pb.Status.Table, writers: int) -> str:
    """The side that the other waits for."""
    if status.finished or not (writers or table.samplers):
        return "none"
    writers_wait = writers and table.writer_blocked_ratio > WAITS
    samplers_wait = table.sampler_blocked_ratio > WAITS
    if not table.samplers or (writers_wait and not samplers_wait):
        return "learner"
    if status.busy_ratio > SATURATED:
        return "server"
    if not writers or (samplers_wait and not writers_wait):
        return "actors"
    return "credit" if writers_wait else "none"


def _share(part: float, whole: float) -> float:
    return min(max(part / whole, 0.0), 1.0)


def _actor(writer: WriterSession, then: _Moment, now: _Moment) -> pb.Status.Actor:
    steps, blocked = now.writers[writer]
    steps_then, blocked_then = then.writers.get(writer, (0, 0.0))
    seconds = now.at - max(then.at, writer.opened_at)
    return pb.Status.Actor(
        host=writer.host,
        tables=writer.tables,
        lanes=writer.lanes,
        steps=steps,
        env_failures=writer.env_failures,
        policy_version=writer.version_sent,
        waiting_for="room" if writer.pending else "credit" if writer.want else "",
        blocked_seconds=blocked,
        silent_seconds=max(now.at - writer.heard_at, 0.0),
        step_rate=(steps - steps_then) / seconds,
        blocked_ratio=_share(blocked - blocked_then, seconds),
    )
