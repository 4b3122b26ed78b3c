"""A server's samplers: their calls from start to end. Each table's feed answers them."""

import math
from dataclasses import replace

from millpond_core.data.arrays import Array
from millpond_core.data.batch import FlatBatch
from millpond_core.errors import ConfigError, MillpondError, ServerUnavailableError
from millpond_replay.flow.feed import Feed, Feeds
from millpond_replay.flow.groups import Group
from millpond_replay.flow.sessions import (
    LONGEST_NAME,
    Clock,
    SamplerOpening,
    SamplerPeer,
    SamplerSession,
    Take,
)
from millpond_replay.run.run import Run
from millpond_replay.tables.store import Request

MAX_PREFETCH = 64
_LONGEST_BELIEVED_WAIT = 3600.0


class Samplers:
    """Takes what samplers say."""

    def __init__(self, feeds: Feeds, run: Run, clock: Clock) -> None:
        self._feeds = feeds
        self._run = run
        self._clock = clock
        self._groups: dict[tuple[str, str], Group] = {}  # They are by table and name.

    def open(self, peer: SamplerPeer, opening: SamplerOpening) -> SamplerSession:
        """Starts a session, and ends any earlier one that has its id."""
        feed = self._feeds[opening.table]
        feed.check_limits(opening.request)
        if len(opening.id) > LONGEST_NAME:
            raise ConfigError("a sampler's id is a UUID")
        if opening.prefetch > MAX_PREFETCH:
            raise ConfigError(f"prefetch is at most {MAX_PREFETCH}, not {opening.prefetch}")
        for earlier in list(feed.samplers):
            if opening.id and earlier.opening.id == opening.id:
                feed.detach(earlier, ServerUnavailableError("it has connected again"))
        feed.store.check_request(opening.request)
        if opening.last_batch:  # Only a sampler that is reconnecting has had a batch.
            self._run.note_old_client()
        sampler = SamplerSession(peer=peer, opening=opening, last_batch=opening.last_batch)
        if seat := opening.seat:
            if not (seat.rank < seat.world_size and 0 < len(seat.group) <= LONGEST_NAME):
                raise ConfigError("a group needs a short name, and ranks below its world_size")
            group = self._groups.setdefault((opening.table, seat.group), Group(feed, seat))
            group.join(sampler, seat)
        else:
            feed.samplers.append(sampler)
        return sampler

    def take(self, sampler: SamplerSession, batch_id: int, timeout: float) -> None:
        """Notes that the sampler asks to use a batch, or with id 0 that it waits for one."""
        self._count_early_uses(sampler, up_to=math.inf)  # The versions may never come.
        if sampler.granted and not sampler.opening.seat:
            sampler.peer.again()  # It asked while a grant was on its way.
            return
        sampler.take = Take(batch_id, deadline=self._clock() + timeout)
        sampler.hungry = True

    def claim(self, sampler: SamplerSession, batch_id: int) -> None:
        """Notes that the sampler wants the batches up to this one granted ahead of their turns."""
        if not (sampler.opening.may_claim and self._feed_of(sampler).store.settings.serves_once):
            raise MillpondError('"claim" is for a sampler whose "opened" has "takes_claims"')
        sampler.last_claim = batch_id

    def used(self, sampler: SamplerSession, waited: float, version: int = 0) -> None:
        """Notes that the sampler has used its oldest batch, after waiting this many seconds.

        If it trains a `version` that has yet to arrive, the use is counted when that does.
        """
        feed = self._feed_of(sampler)
        is_early = version > feed.store.version or sampler.early_uses
        if group := self._group_of(sampler):
            group.used(sampler)
        elif is_early and len(sampler.early_uses) < sampler.granted:
            sampler.early_uses.append(version)
        else:
            feed.use(sampler)
        if 0 < waited < _LONGEST_BELIEVED_WAIT:
            feed.sampler_blocked_seconds += waited

    def update_priorities(self, sampler: SamplerSession, keys: Array, priorities: Array) -> None:
        self._feed_of(sampler).store.update_priorities(keys, priorities)

    def end(self, sampler: SamplerSession, error: Exception | None) -> None:
        if group := self._group_of(sampler):
            group.leave(sampler, error)
        else:
            self._feed_of(sampler).detach(sampler, error)

    def leave(self, sampler: SamplerSession) -> None:
        """Ends a sampler that says it has not used the batches which it has yet to report."""
        if not sampler.opening.seat:  # The rest of a group may have used their parts.
            sampler.granted = len(sampler.early_uses)
        self.end(sampler, None)

    def note_versions(self) -> None:
        """Counts the uses that were waiting for the versions which the tables now have."""
        for feed in self._feeds.values():
            for sampler in list(feed.samplers):
                self._count_early_uses(sampler, up_to=feed.store.version)

    def pass_takes_on(self, now: float, finished: bool) -> None:
        """Has each group ask its table for what its members wait for."""
        for key, group in list(self._groups.items()):
            group.pass_takes_on(now, finished)
            if not group.members:
                del self._groups[key]

    def top_priorities(self, table: str, request: Request) -> FlatBatch:
        """Answers a TopPriorities call, which needs no session."""
        feed = self._feeds[table]
        # A caller may ask for more windows than there are, to get them all.
        feed.check_limits(replace(request, size=min(request.size or 1, feed.store.held or 1)))
        return feed.store.top_priorities(request)

    def _count_early_uses(self, sampler: SamplerSession, up_to: float) -> None:
        while sampler.early_uses and sampler.early_uses[0] <= up_to:
            sampler.early_uses.popleft()
            self._feed_of(sampler).use(sampler)

    def _group_of(self, sampler: SamplerSession) -> Group | None:
        seat = sampler.opening.seat
        return self._groups[sampler.opening.table, seat.group] if seat else None

    def _feed_of(self, sampler: SamplerSession) -> Feed:
        return self._feeds[sampler.opening.table]
