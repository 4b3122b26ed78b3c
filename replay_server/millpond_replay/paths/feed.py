"""One path table's samplers, and what they mean for its writers."""

from functools import partial
from typing import Any

from millpond_core.chunk import Chunk
from millpond_replay.feed import Feed
from millpond_replay.paths.credit import Outlook, allowance
from millpond_replay.paths.store import PathStore, Reservation
from millpond_replay.records import Records, remember
from millpond_replay.sessions import SamplerSession, on_failure
from millpond_replay.store import Request

CLAIM_SECONDS = 10.0
"""How long a batch sent to a waiting sampler is safe from being recalled for another."""


class PathFeed(Feed):
    store: PathStore

    def __init__(self, store: PathStore, records: Records) -> None:
        super().__init__(store)
        self._records = records
        self._request = Request(None)  # outlives its sampler, which may open again
        self._taken_at_version: int | None = None

    def figures(self) -> dict[str, Any]:
        store = self.store
        return super().figures() | {
            "open_steps": store.open,
            "ready_steps": store.ready.steps,
            "prefetched_steps": store.reserved,
            "sampled_steps": store.sampled,
            "dropped_steps": store.dropped,
            "policy_lag": store.lag,
        }

    def is_stale(self, version: int) -> bool:
        return self.store.is_stale(version)

    def advance(self, version: int) -> None:
        self.store.advance(version)
        for sampler in self.samplers:
            parcels = (parcel for _, held in sampler.held for parcel in held.parcels)
            if any(self.store.is_stale(parcel.version) for parcel in parcels):
                self._recall(sampler)

    def has_room(self, chunk: Chunk) -> bool:
        # `serve` has run, so a sampler with a size that holds nothing could not be served.
        stalled = bool(self.samplers) and all(each.request.size for each in self.samplers)
        return self.store.has_room(chunk, stalled)

    def allowance(self, lanes: int, wanted: int, ahead: bool) -> int:
        if self.samplers:
            self._request = max((each.request for each in self.samplers), key=lambda r: r.size or 0)
        outlook = Outlook(
            request=self._request,
            due=self._taken_at_version != self.store.version
            or any(sampler.hungry for sampler in self.samplers),
            prefetched=sum(held.slots.size for each in self.samplers for _, held in each.held),
            leases=[(lease.lanes, lease.length) for lease in self.leases],
            writers=len(self.writers),
        )
        return allowance(self.store, outlook, lanes, wanted, ahead)

    def serve(self, now: float, finished: bool) -> None:
        """Answers the samplers that wait, longest first, and then sends batches ahead."""
        self._recall_overtaken()
        for sampler in [each for each in self.samplers if each.take]:
            with on_failure(partial(self.detach, sampler)):
                self._answer(sampler, now, finished)
        if any(sampler.take and not sampler.held for sampler in self.samplers):
            return
        for sampler in [each for each in self.samplers if each.request.size]:
            with on_failure(partial(self.detach, sampler)):
                while len(sampler.held) < sampler.prefetch and self._send(sampler):
                    pass

    def _answer(self, sampler: SamplerSession, now: float, finished: bool) -> None:
        take, peer = sampler.take, sampler.peer
        assert take
        # "All there are" includes what is about to arrive and could not wait for a later batch.
        may_send = not sampler.held and (sampler.request.size or self._last_chance() is None)
        if may_send and not self._send(sampler):
            for other in [each for each in self.samplers if each.held and each.claim < now]:
                self._recall(other)
            self._send(sampler)
        if sampler.held and sampler.held[0][0] != take.batch_id:
            sampler.claim = now + CLAIM_SECONDS
            peer.again()
        elif sampler.held and not self._should_wait(sampler.held[0][1]):
            self.store.consume(sampler.held.popleft()[1])
            if sampler.id:
                remember(self._records.last_taken, sampler.id, take.batch_id)
            self._taken_at_version, sampler.hungry = self.store.version, False
            sampler.claim = 0.0
            self._request = sampler.request
            self.samplers.remove(sampler)
            self.samplers.append(sampler)
            peer.taken()
        elif finished:
            self.detach(sampler, None)
        elif now >= take.deadline:
            peer.starved(
                f"{self.store.waiting_for(sampler.request)}; "
                f"{len(self.writers)} writers are connected, "
                f"and have promised {self.promised} steps"
            )
        else:
            return
        sampler.take = None

    def _send(self, sampler: SamplerSession) -> bool:
        if (reservation := self.store.reserve(sampler.request)) is None:
            return False
        sampler.batches_sent += 1
        sampler.held.append((sampler.batches_sent, reservation))
        batch = self.store.gather(reservation, sampler.request)
        sampler.peer.batch(sampler.batches_sent, batch, self.store.settings.compress)
        return True

    def _last_chance(self) -> int | None:
        """The version of steps that are being made, and would be stale after the next publish."""
        expiring = (e.version for e in self.leases if self.store.is_stale(e.version, 1))
        return min(expiring, default=None)

    def _should_wait(self, batch: Reservation) -> bool:
        version = self._last_chance()
        return version is not None and batch.parcels[-1].rank > version

    def _recall_overtaken(self) -> None:
        """Steps of an older version have arrived, and must be served before what was sent ahead."""
        rank = self.store.ready.first_rank
        for sampler in self.samplers:
            if rank is not None and sampler.held and sampler.held[-1][1].parcels[-1].rank > rank:
                self._recall(sampler)

    def _recall(self, sampler: SamplerSession) -> None:
        self._release(sampler)
        sampler.peer.recall()
