"""Serves a table that gives each step out once, as a path table does."""

import math
from dataclasses import replace
from typing import Any

from millpond_core.data.chunk import Chunk
from millpond_replay.flow.doubts import Doubts
from millpond_replay.flow.feed import Feed
from millpond_replay.flow.groups import Group, leaders
from millpond_replay.flow.sessions import (
    Clock,
    SamplerOpening,
    SamplerSession,
    SentBatch,
    WriterSession,
)
from millpond_replay.settings import ServerSettings
from millpond_replay.tables.queue_store import QueueStore
from millpond_replay.tables.requests import Demand, Request, Reservation

_PAUSE_SECONDS = 1.0  # A writer may take this long between a chunk and its request for credit.


class QueueFeed(Feed):
    """Sends a batch ahead only if it will still be within `max_lag` when it is used.

    It assumes that the learner publishes once after each batch. At `max_lag = 1`, steps of the
    newest version can therefore go in one of the next two batches at the latest.
    If the learner publishes more often, its sampler finds a batch stale, and rewinds. If it
    publishes less often, its sampler sends `want`, and gets a batch that is fresh now.

    A batch also waits for steps that writers are still making, if those are older than its own
    and would be too old for the batch after it.
    """

    store: QueueStore

    def __init__(self, store: QueueStore, limits: ServerSettings, clock: Clock) -> None:
        super().__init__(store, limits, clock)
        self._doubts = Doubts(store, limits.writer_grace_seconds)
        self._request = Request(None)  # Credit is for such batches, even while no sampler is open.
        self._last_used_under = -1  # This is the version under which the last batch was used.
        self._is_stopping = False

    # For writers

    def has_room(self, chunk: Chunk) -> bool:
        # It is only worth finding out whether the table has stalled if it is full.
        return super().has_room(chunk) or (self._has_stalled() and self.store.has_room(chunk, True))

    def demand(self) -> Demand:
        """Adds the size of a batch, the steps sent ahead, and whether a batch is due.

        One is due if this version has yet to be trained on, or if a sampler wants another.
        """
        requests = [each for each in map(self._next_request, self.groups) if each]
        if requests:
            self._request = max(requests, key=lambda request: request.size or 0)
        elif self.groups:
            return replace(super().demand(), request=None)
        is_any_starving = any(self._wants(g.next_in_line()[1], unformed=True) for g in self.groups)
        is_any_wanting = is_any_starving or any(
            self._wants([each for each in leaders(group.members) if each.used == group.used])
            for group in self.groups
        )
        held = 0
        for group in self.groups:
            # A batch that its sampler is waiting for is no supply for another that waits too.
            first = group.used + 1 + (is_any_starving and _is_waiting(group))
            if not (leader := group.leader).is_asked_to_rewind:
                held += sum(each.whole_size for each in leader.sent if each.number >= first)
        # For each publish that is still on its way, a batch has been used and needs no credit.
        ahead = max(self._last_used_under - self.store.version, 0) * (self._request.size or 0)
        due = is_any_wanting or self.store.version > self._last_used_under
        return replace(super().demand(), request=self._request, due=due, prefetched=held + ahead)

    def is_stale(self, version: int | None) -> bool:
        return self.store.is_stale(version)

    # For the run

    def note_version(self, policy: str, version: int) -> None:
        """Learns a policy's newest version."""
        before = self.store.version
        self.store.note_version(policy, version)
        if self._limits_lag and self.store.version != before:
            for sampler in self.samplers:
                sampler.peer.version(self.store.version)

    def note_restored(self) -> None:
        """Learns that the table and the policies have just come from a snapshot."""
        # A learner that resumes may publish before it uses a batch. So credit counts on one
        # batch fewer for now, unless that would leave none.
        if not self.store.is_stale(self.store.version, after_publishes=1):
            self._last_used_under = self.store.version

    def clear(self) -> None:
        super().clear()
        self._doubts.clear()
        for sampler in self.samplers:
            for batch in sampler.sent:
                batch.is_cleared = True
            _ask_to_rewind(sampler)

    def stop_serving(self) -> bool:
        self._is_stopping = True
        for sampler in self.samplers:
            _ask_to_rewind(sampler)
        return not any(sampler.sent for sampler in self.samplers)

    # What a sampler says

    def resume(self, opening: SamplerOpening) -> None:
        self._doubts.resolve(opening)

    def acknowledge(self, sampler: SamplerSession, number: int) -> None:
        group = next(each for each in self.groups if sampler in each.members)
        before = group.used
        super().acknowledge(sampler, number)
        if sampler in leaders(group.members) and (sampler.published or group.used > before):
            self._last_used_under = sampler.published or self.store.version

    def detach(self, sampler: SamplerSession, error: Exception | None) -> None:
        self._doubts.add(sampler.opening, sampler.sent)
        sampler.sent.clear()
        super().detach(sampler, error)

    # What the broker asks

    def serve(self, finished: bool, is_full: bool) -> None:
        """Sends the batches that are wanted now. Others go ahead only if nobody is left waiting."""
        if self._is_stopping:
            return
        is_any_left_waiting = False
        for group in self.groups:
            # At the end, one rank may empty the table however far behind another is.
            if not group.is_whole or (group.obstacle() and not finished):
                continue
            lacking = group.next_in_line()[1]
            if self._wants(lacking, unformed=True) and not self._try_to_send(group, 0, is_full):
                is_waiting = any(each.is_waiting for each in lacking)
                is_any_left_waiting |= is_waiting and not self._is_congested(lacking)
        if is_any_left_waiting:
            # The next steps are for it, and so are the ones that idle samplers hold.
            for group in self.groups:
                if not _is_waiting(group):
                    for member in group.members:
                        _ask_to_rewind(member, after=group.used)
            return
        for group in self.groups:
            while group.members and group.members[0].request.size and not group.obstacle():
                if not self._try_to_send(group, self._publishes_before_next(group), is_full):
                    break

    def settle(self, now: float, finished: bool) -> None:
        self._doubts.expire(now)
        super().settle(now, finished)

    # Helpers

    @property
    def _limits_lag(self) -> bool:
        """Whether the table has a `max_lag`, which is to say that steps can ever go stale."""
        return self.store.is_stale(0, after_publishes=2**62)

    def _oldest_version(self, reservation: Reservation) -> int | None:
        return reservation.version if self._limits_lag else None

    def _take_back(self, batch: SentBatch) -> None:
        if batch.is_cleared:
            self.store.drop(batch.reservation, "cleared")
        else:
            super()._take_back(batch)

    def _wants(self, members: list[SamplerSession], unformed: bool = False) -> bool:
        """Says whether these members want a batch now, or with `unformed` one yet to be formed.

        A want that follows a publish counts only once that publish has arrived.
        """
        return any(
            each.wants_next
            and each.published <= self.store.version
            and not (unformed and each.formed > each.used)
            for each in leaders(members)
        )

    def _next_request(self, group: Group) -> Request | None:
        """Returns what credit should cover of each of a group's batches, or None if nothing."""
        sampler, request = group.members[0], group.request
        if not (sampler.opening.in_parts and request.size and self._limits_lag):
            return request
        size = 0
        if sampler.sent and sampler.sent[0].number == sampler.used + 1:
            size = sampler.sent[0].reservation.size
        elif sampler.orders and sampler.formed == sampler.used:
            size = sum(sampler.orders[0].counts) * (request.length or 1)
        return replace(request, size=size) if size else None

    def _publishes_before_next(self, group: Group) -> int:
        """Returns how many versions are expected before the group's next batch is used."""
        version = self.store.version
        next_use = max(version, self._last_used_under + 1, *(m.published for m in group.members))
        return next_use - version + max(group.next_in_line()[0] - group.used - 1, 0)

    def _try_to_send(self, group: Group, publishes: int, is_full: bool) -> bool:
        """Sends the group's next batch, if it will be fresh after this many more publishes."""
        store = self.store
        # A step's rank is its place in the table's order, which under a max_lag is its version.
        if publishes and store.is_stale(store.lowest_rank(), publishes):
            return False
        # A batch must not wait for steps that may be waiting for the room that it would make.
        expiring = None if is_full else self._version_that_needs(publishes, group.request.size)
        if expiring is not None and group.request.size is None:
            return False
        if (reservation := self._reserve(group)) is None:
            return False
        if expiring is not None and reservation.rank > expiring:
            store.release(reservation)
            return False
        self._send(group, reservation)
        return True

    def _version_that_needs(self, publishes: int, size: int | None) -> int | None:
        """Returns the oldest version whose steps on their way must be in the group's next batch.

        That batch is used after these publishes. They must, if the later batches in which they are
        fresh have no room for them and for the older ones.
        """
        steps = 0
        for version, promised in sorted(self.leases.versions.items()):
            steps += promised
            batches = math.ceil(steps / size) if size else 1
            if self.store.is_stale(version, publishes + batches):
                return version
        return None

    def _has_stalled(self) -> bool:
        """Says whether no batch can leave before more steps come."""
        return bool(self.groups) and all(
            group.is_whole and group.request.size and not self._can_fill(group.request)
            for group in self.groups
        )

    def _can_fill(self, request: Request) -> bool:
        if reservation := self.store.reserve(request):
            self.store.release(reservation)
        return reservation is not None

    def _may_yet_fill(self, group: Group) -> bool:
        are_steps_coming_back = any(each.is_asked_to_rewind for each in self.samplers)
        return are_steps_coming_back or self._can_fill(group.next_in_line()[2])

    def _stock(self, sampler: SamplerSession, now: float) -> dict[str, Any]:
        def will_make_steps(writer: WriterSession) -> bool:
            has_credit = any(lease in self.leases for lease in writer.leases)
            is_about_to_ask = writer.admitted and now < writer.heard_at + _PAUSE_SECONDS
            return bool(writer.credit_request) or has_credit or is_about_to_ask

        making = filter(will_make_steps, self.writers) if self._limits_lag else ()
        return super()._stock(sampler, now) | {"lanes": sum(each.lanes for each in making)}

    def _reason_for_waiting(self, group: Group) -> str:
        return f"{super()._reason_for_waiting(group)}, and have promised {self.promised} steps"


def _is_waiting(group: Group) -> bool:
    return any(each.is_waiting for each in group.members)


def _ask_to_rewind(sampler: SamplerSession, after: int = 0) -> None:
    """Asks once, if the sampler holds any batch after this one."""
    if sampler.sent and sampler.sent[-1].number > after and not sampler.is_asked_to_rewind:
        sampler.is_asked_to_rewind = True
        sampler.peer.ask_to_rewind()
