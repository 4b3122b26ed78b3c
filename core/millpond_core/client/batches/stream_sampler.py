"""The sampler that `Client.sample` gives: a merger, with threads that feed it and a clock."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from millpond_core.client import held_steps
from millpond_core.client.batches.inbox import Arrival
from millpond_core.client.batches.merger import Merger
from millpond_core.client.batches.mixing import mixed
from millpond_core.client.batches.sample_call import SampleCall
from millpond_core.client.batches.sources import ShardedSource, Source
from millpond_core.client.connection import Connection
from millpond_core.client.frameworks import Delivery
from millpond_core.client.sampler import Sampler
from millpond_core.client.servers import Servers
from millpond_core.client.stream import GRACE_SECONDS, POLL_SECONDS
from millpond_core.data.arrays import Array
from millpond_core.data.batch import Batch, mean_lag
from millpond_core.data.field_update import FieldUpdate
from millpond_core.data.priorities import checked_update, refuse_priorities
from millpond_core.data.tree import Tree, nest
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.forks import Owner
from millpond_core.system.interrupts import uninterrupted
from millpond_core.system.shard import SHARD_BIT
from millpond_core.wire.messages import status_to_dict

_CLOSE_SECONDS = 5.0


class StreamSampler(Sampler):
    """Has a stream for each table that it draws from, on each server.

    The high bits of a window's key say which stream it came from, as the table's index in the mix
    times the number of shards, plus the shard. That is how an update finds its way back.

    Args:
        openings: What it asks of each table. In a mix, one that has no share is None.
        is_a_mix: Whether its batches say which table each window came from.
        published: Gives the newest version of a policy that this client has published, or 0.
    """

    def __init__(
        self,
        servers: Servers,
        openings: Mapping[str, pb.SampleRequest.Open | None],
        *,
        is_a_mix: bool,
        delivery: Delivery,
        timeout: float | None,
        published: Callable[[str], int],
    ) -> None:
        self._servers = servers
        self._tables = tuple(openings)
        self._is_a_mix = is_a_mix
        self._delivery = delivery
        self._timeout = math.inf if timeout is None else timeout
        self._owner = Owner()
        self._closed = self._is_over = False
        self._last_versions: tuple[int, Array | None] = 0, None
        self._shards = len(servers.connections)
        # A batch that needs no joining is made ready as it arrives, beside the user's work.
        self._is_joined = is_a_mix or self._shards > 1

        self._changed = servers.connections[0].new_condition()  # It guards what follows.
        self._calls: dict[int, SampleCall] = {}  # They are by the high bits of their keys.
        sources: dict[int, Source] = {}
        for place, opening in enumerate(openings.values()):
            if opening is None:
                continue
            opening.in_parts = self._shards > 1
            calls = [self._new_call(each, opening, published) for each in servers.connections]
            self._calls |= dict(enumerate(calls, start=place * self._shards))
            kind = ShardedSource if opening.in_parts else Source
            sources[place] = kind([each.inbox for each in calls])
        self._merger = Merger(sources)
        try:
            self._open()
        except BaseException:
            self._leave(seconds=0 if self._timeout < math.inf else 1)
            raise

    @property
    def closed(self) -> bool:
        return self._closed

    @uninterrupted
    def __next__(self) -> Batch:
        self._check_open()
        if self._is_over:
            raise StopIteration
        with self._changed:
            parts = self._merger.take()
        parts = parts or self._wait_for_parts()
        first = next(iter(parts.values()))
        self._last_versions = self._merger.inboxes[0].published, first.versions
        batch = first.batch
        if self._is_a_mix:
            flat = {place: each.batch for place, each in parts.items()}
            batch = mixed(flat, self._tables, key_step=self._shards << SHARD_BIT)
        ready: Batch = self._delivery.make_batch(batch) if self._is_joined else batch
        self._delivery.hand_over(ready)
        return ready

    @uninterrupted
    def update_priorities(self, keys: Any, priorities: Any) -> None:
        self._check_open()
        if self._serves_once:
            refuse_priorities(self._tables[0])
        keys, priorities = checked_update(keys, priorities)
        calls = self._calls.values()
        self._raise_any_failure()
        if not self._wait(lambda: all(c.has_room_for_priorities for c in calls), self._timeout):
            reason = self._interruption() or "the server has yet to take the earlier ones"
            raise TimeoutError(f"could not send priorities within {self._timeout:g} s: {reason}")
        with self._changed:
            for call, rows, own_keys in self._by_call(keys):
                call.send_priorities(own_keys, priorities[rows])

    def update_fields(self, keys: Any, columns: Tree) -> int:
        self._check_open()
        update = FieldUpdate.of(keys, columns)
        applied = 0
        for call, rows, own_keys in self._by_call(update.keys):
            part = FieldUpdate.of(own_keys, nest({p: c[rows] for p, c in update.columns.items()}))
            table = call.inbox.opening.table
            stale = self._servers.update_fields(call.connection, table, part, self._timeout)
            applied += len(own_keys) - stale
        return len(update.keys) - applied

    def close(self) -> None:
        if not self._owner.is_elsewhere:
            self._closed = True
            self._leave(_CLOSE_SECONDS)

    # For Millpond's own use

    @property
    def policy_lag(self) -> float | None:
        """The mean lag of the last batch, if this client publishes the table's policy."""
        published, versions = self._last_versions
        return mean_lag(published, versions) if published and versions is not None else None

    def status(self) -> dict[str, Any]:
        """Returns the newest status that has come, which counts every step of the batches so far.

        The first call waits for one. From then on the servers send theirs unasked.
        """
        inboxes = next(iter(self._merger.sources.values())).inboxes
        with self._changed:
            for inbox in inboxes:
                inbox.follow_status()
            self._wait(
                lambda: (
                    any(each.status for each in inboxes)
                    and all(each.status or not each.is_open for each in inboxes)
                ),
                math.inf,
            )
            known = {n: each for n, each in enumerate(inboxes) if each.status}
            known = {n: each for n, each in known.items() if each.is_open} or known
            statuses = {n: status_to_dict(each.status) for n, each in known.items() if each.status}
        return self._servers.combined(statuses)

    def note_cleared(self, table: str) -> None:
        """Gives back the paths of a table that this client has just cleared."""
        with self._changed:
            if self._serves_once and table in self._tables:
                for inbox in self._merger.inboxes:
                    inbox.rewind()

    # Helpers

    def _new_call(
        self,
        connection: Connection,
        opening: pb.SampleRequest.Open,
        published: Callable[[str], int],
    ) -> SampleCall:
        def on_break(lost: Connection) -> None:
            self._servers.note_lost(lost)
            self._merger.update()

        return SampleCall(
            connection,
            opening,
            changed=self._changed,
            make_batch=(lambda batch: batch) if self._is_joined else self._delivery.make_batch,
            card=None if self._is_joined else self._delivery.card,
            published=published,
            on_message=lambda *arrived: self._merger.receive(*arrived),
            on_break=on_break,
        )

    def _open(self) -> None:
        """Waits until every server has answered, but for a shard that is down or frozen."""

        def is_open_somewhere() -> bool:
            sources = self._merger.sources.values()
            return all(any(each.opened for each in source.inboxes) for source in sources)

        def is_open() -> bool:
            calls = self._calls.values()
            up = [each for each in calls if not self._servers.is_down(each.connection)]
            return is_open_somewhere() and all(each.inbox.opened for each in up)

        for call in self._calls.values():
            call.stream.begin()
        seconds = max(self._timeout, 2 * GRACE_SECONDS)
        while not (self._wait(is_open, seconds) or is_open_somewhere()):
            # A server that answers is only busy, as it is while it compiles or loads a dataset.
            if reason := self._interruption() or self._servers.reason_for_silence():
                raise TimeoutError(f"no answer within {self._timeout:g} s: {reason}")
        self._raise_any_failure()
        self._serves_once = False
        for inbox in self._merger.inboxes:
            if inbox.opened and inbox.opened.serves_once:
                self._serves_once = True
                if self._is_a_mix:
                    table = inbox.opening.table
                    raise ConfigError(f'only window tables can share a batch, unlike "{table}"')
        with self._changed:
            self._merger.begin()

    def _wait_for_parts(self) -> dict[int, Arrival]:
        merger, started = self._merger, time.monotonic()

        def is_decided() -> bool:
            return not merger.awaited() or merger.is_over or self._has_a_call_ended()

        with self._changed:
            merger.want()
        try:
            # A path table gets a writer's steps late, since a shorter chunk changes its advantages.
            patience = min(POLL_SECONDS, self._timeout) if self._serves_once else 0.0
            if not self._wait(is_decided, patience):
                for table in self._tables:
                    held_steps.send(table)
            while self._wait(is_decided, started + self._timeout - time.monotonic()):
                with self._changed:
                    if parts := merger.take(time.monotonic() - started):
                        return parts
                    if is_decided():
                        break
        except BaseException:
            with self._changed:
                merger.give_up()
            raise
        return self._last_chance(started)

    def _last_chance(self, started: float) -> dict[int, Arrival]:
        """Gives up waiting. A batch that the server has sent by then still counts."""
        merger = self._merger

        def has_an_answer() -> bool:
            reachable = [each for each in merger.awaited() if each.is_open]
            return not reachable or any(each.reason for each in reachable)

        with self._changed:
            if not merger.is_over:
                merger.give_up()
                self._wait(lambda: has_an_answer() or self._has_a_call_ended(), GRACE_SECONDS)
            if parts := merger.take(time.monotonic() - started):
                return parts
            self._raise_any_failure()
            self._is_over = merger.is_over or self._has_a_call_ended()
            reasons = [each.reason for each in merger.awaited() if each.is_open and each.reason]
            down = sum(not each.is_open for each in merger.inboxes) // len(merger.sources)
        if self._is_over:
            self._leave(_CLOSE_SECONDS)
            raise StopIteration
        reason = reasons[0] if reasons else self._interruption() or self._silence()
        if reasons and down:
            reason += f", and {down} of its shards cannot be reached"
        raise TimeoutError(f"no batch within {self._timeout:g} s: {reason}")

    def _wait(self, done: Callable[[], object], seconds: float) -> bool:
        """Says whether `done` came to hold in time. It raises if a stream fails first."""
        deadline = time.monotonic() + seconds
        with self._changed:
            while not done():
                self._raise_any_failure()
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._changed.wait(min(left, POLL_SECONDS))
            return True

    def _has_a_call_ended(self) -> bool:
        return any(each.stream.ended for each in self._calls.values())

    def _raise_any_failure(self) -> None:
        for call in self._calls.values():
            call.stream.check()
        self._servers.check()

    def _interruption(self) -> str:
        return next(filter(None, (each.stream.interrupted for each in self._calls.values())), "")

    def _silence(self) -> str:
        awaited = self._merger.awaited()
        silent = (each for each in self._calls.values() if each.inbox in awaited or not awaited)
        return next(silent).connection.no_answer_reason

    def _by_call(self, keys: Array) -> Iterator[tuple[SampleCall, Any, Array]]:
        """Yields the call that each key came from, with its rows, and those keys as it has them."""
        for bits, call in self._calls.items():
            if not self._is_joined:
                yield call, slice(None), keys
            elif len(rows := np.flatnonzero(keys >> SHARD_BIT == bits)):
                yield call, rows, keys[rows] - (bits - bits % self._shards << SHARD_BIT)

    def _check_open(self) -> None:
        self._owner.check()
        if self._closed:
            raise MillpondError("this sampler is closed")

    def _leave(self, seconds: float) -> None:
        """Gives back the batches that were not used, and ends every call."""
        with self._changed:
            for call in self._calls.values():
                call.inbox.leave()
                call.stream.half_close()
        for call in self._calls.values():
            call.stream.close(seconds, None if self._timeout == math.inf else self._timeout)
