"""Serves a table that gives each step out once, as a path table does."""

import math
from dataclasses import replace
from functools import partial
from itertools import islice

from millpond_core.data.priorities import refuse_priorities
from millpond_replay.flow.feed import CONGESTED, Feed
from millpond_replay.flow.records import Records
from millpond_replay.flow.sessions import SamplerSession, on_failure
from millpond_replay.settings import ServerSettings
from millpond_replay.tables.store import Demand, Request, Reservation, Store

PROTECTED_SECONDS = 10.0
"""How long a batch that was sent to a waiting sampler is safe from being recalled for another."""


class QueueFeed(Feed):
    """A batch that was sent ahead stays the table's until its sampler takes it.

    Until then it is recalled if it goes stale, if older steps arrive that must be served first, or
    if another sampler is waiting and the table has nothing else.

    A sampler that claims batches, or that runs ahead, may be granted one before it asks.
    A granted batch is never recalled.
    So it is granted only if it will be fresh in its turn, and no older steps need that turn.
    """

    def __init__(self, store: Store, limits: ServerSettings, records: Records) -> None:
        super().__init__(store, limits)
        self._records = records
        self._request = Request(None)  # It outlives its sampler, which may open again.
        self._version_at_last_take: int | None = None

    @property
    def stalled(self) -> bool:
        # `serve` has run, so a sampler with a size and room has been sent all that could be filled.
        samplers = self.samplers
        return bool(samplers) and all(each.request.size and not each.congested for each in samplers)

    def demand(self) -> Demand:
        if self.samplers:
            requests = [sampler.request for sampler in self.samplers]
            self._request = max(requests, key=lambda request: request.size or 0)
        new_version = self._version_at_last_take != self.store.version
        return replace(
            super().demand(),
            request=self._request,
            due=new_version or any(sampler.hungry for sampler in self.samplers),
            prefetched=sum(b.reservation.size for s in self.samplers for b in s.prefetched),
        )

    def note_version(self, policy: str, version: int) -> None:
        super().note_version(policy, version)
        for sampler in self.samplers:
            recallable = islice(sampler.prefetched, sampler.granted, None)
            if any(self.store.is_stale(each.reservation.version) for each in recallable):
                self._recall(sampler)

    def note_restored(self) -> None:
        # A learner that resumes may publish before it takes a batch. So credit counts on one
        # batch fewer for now, unless that would leave none.
        if not self.store.is_stale(self.store.version, after_publishes=1):
            self._version_at_last_take = self.store.version

    def clear(self) -> None:
        for sampler in self.samplers:
            if sampler.next_batch:
                self._recall(sampler)
        super().clear()

    def use(self, sampler: SamplerSession) -> None:
        if not sampler.granted:
            refuse_priorities(self.store.name)  # The sampler takes this for a window table.
        self._count_as_served(sampler)

    def detach(self, sampler: SamplerSession, error: Exception | None) -> None:
        if sampler.granted and sampler.last_claim:
            # A sampler reports each claimed batch before it uses it. Unreported ones come back.
            used = len(sampler.early_uses) + sampler.peer.uses_on_their_way()
            for _ in range(min(used, sampler.granted)):
                self._count_as_served(sampler)
            sampler.granted = 0
        super().detach(sampler, error)

    def serve(self, now: float, finished: bool) -> None:
        if not self.samplers:
            return
        self._recall_overtaken()
        self._note_congestion()
        for sampler in [each for each in self.samplers if each.take]:
            with on_failure(partial(self.detach, sampler)):
                self._answer_take(sampler, now, finished)
        if any(each.take and not (each.next_batch or each.congested) for each in self.samplers):
            return  # The next steps are for a sampler that waits, and none go ahead to another.
        for sampler in [each for each in self.samplers if each.request.size]:
            with on_failure(partial(self.detach, sampler)):
                while sampler.can_prefetch and self._send_batch(sampler):
                    pass
                while self._may_grant_early(sampler):
                    self._grant(sampler)

    def _may_grant_early(self, sampler: SamplerSession) -> bool:
        """Says whether it wants its next batch early, and that will be fresh in its turn.

        Its turn comes after one publish for each batch before it.
        """
        batch = sampler.next_batch
        if batch is None or not (sampler.opening.runs_ahead or batch.id <= sampler.last_claim):
            return False
        is_training = self._version_at_last_take == self.store.version
        publishes = sampler.granted + is_training
        if self._must_wait(batch.reservation, after_publishes=publishes):
            return False
        return not self.store.is_stale(batch.reservation.version, after_publishes=publishes)

    def _answer_take(self, sampler: SamplerSession, now: float, finished: bool) -> None:
        take = sampler.take
        assert take
        if not (sampler.next_batch or sampler.congested):
            self._find_a_batch(sampler, now)
        oldest = sampler.next_batch
        by_grant = sampler.opening.seat is not None or sampler.opening.runs_ahead
        if oldest and oldest.id != take.batch_id and not by_grant:
            sampler.protected_until = now + PROTECTED_SECONDS
            sampler.peer.again()
        elif oldest and not self._must_wait(oldest.reservation):
            (self._grant if by_grant else self._hand_over)(sampler)
        elif finished and not sampler.congested:
            self.detach(sampler, None)
        elif now >= take.deadline:
            shortage = self.store.shortage(sampler.request)
            reason = shortage.reason if shortage else f'table "{self.store.name}" is waiting'
            if sampler.congested:
                reason = CONGESTED
            sampler.peer.starved(
                f"{reason}; {len(self.writers)} writers are connected, "
                f"and have promised {self.promised} steps"
            )
        else:
            return
        sampler.take = None

    def _find_a_batch(self, sampler: SamplerSession, now: float) -> None:
        """Sends a waiting sampler a batch, if need be from the steps that idle ones hold."""
        # "All there are" includes steps that are on their way and cannot wait for a later batch.
        if sampler.request.size is None and self._expiring_version() is not None:
            return
        if self._send_batch(sampler):
            return
        for other in self.samplers:
            if other.next_batch and other.protected_until < now:
                self._recall(other)
        self._send_batch(sampler)

    def _hand_over(self, sampler: SamplerSession) -> None:
        self._count_as_served(sampler)
        sampler.peer.taken()

    def _count_as_served(self, sampler: SamplerSession) -> None:
        batch = self._consume_oldest(sampler)
        if sampler.opening.id:
            self._records.remember_taken(sampler.opening.id, batch.id)
        self._version_at_last_take = self.store.version
        self._request = sampler.request
        sampler.hungry = False
        sampler.protected_until = -math.inf
        self._move_to_back(sampler)
        self._note_congestion()

    def _expiring_version(self, after_publishes: int = 1) -> int | None:
        """Returns the oldest version of leased steps that would be stale after these publishes."""
        versions = self.leases.versions
        return min((v for v in versions if self.store.is_stale(v, after_publishes)), default=None)

    def _must_wait(self, reservation: Reservation, after_publishes: int = 0) -> bool:
        """Says whether steps on their way should be in this batch, in place of newer ones.

        They should if they would be stale for the batch after it. This one's turn comes after
        `after_publishes` more publishes.
        """
        version = self._expiring_version(after_publishes + 1)
        return version is not None and reservation.rank > version

    def _recall_overtaken(self) -> None:
        """Recalls batches if steps have arrived that must be served before some of theirs."""
        rank = self.store.lowest_rank()
        if rank is None:
            return
        for sampler in self.samplers:
            if sampler.next_batch and sampler.prefetched[-1].reservation.rank > rank:
                self._recall(sampler)

    def _recall(self, sampler: SamplerSession) -> None:
        self._take_back(sampler)
        self._note_congestion()  # The recalled batches may have yet to leave.
        sampler.peer.recall()
