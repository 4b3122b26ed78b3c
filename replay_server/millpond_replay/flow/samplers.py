"""A server's samplers: their calls from start to end. Each table's feed forms their batches."""

import math

from millpond_core.data.arrays import Array
from millpond_core.data.priorities import refuse_priorities
from millpond_core.errors import ConfigError, MillpondError, ServerUnavailableError, refuse_config
from millpond_core.system.settings import MAX_PREFETCH
from millpond_replay.flow.feed import Feed
from millpond_replay.flow.feeds import Feeds
from millpond_replay.flow.sessions import (
    LONGEST_NAME,
    Clock,
    SamplerOpening,
    SamplerPeer,
    SamplerSession,
)
from millpond_replay.run.run import Run
from millpond_replay.settings import ServerSettings
from millpond_replay.tables.requests import Order

_LONGEST_BELIEVED_WAIT = 3600.0


class Samplers:
    """Takes what samplers say, and checks it. replay.proto says what each message means."""

    def __init__(self, feeds: Feeds, run: Run, settings: ServerSettings, clock: Clock) -> None:
        self._feeds = feeds
        self._run = run
        self._settings = settings
        self._clock = clock

    def open(self, peer: SamplerPeer, opening: SamplerOpening) -> SamplerSession:
        """Starts a session, in place of any that has its id or its seat, unless it is refused."""
        feed = self._feeds[opening.table]
        self._check(opening)
        request = feed.group_for(opening.seat).request_with(opening)
        feed.check_limits(request)
        feed.store.check_request(request)
        self._replace_earlier(feed, opening)
        group = feed.group_for(opening.seat)  # It is a new one if its only member was replaced.
        feed.resume(opening)
        if opening.used_through:  # Only a sampler that is reconnecting has used a batch.
            self._run.note_old_client()
        used = group.used_by(opening)
        sampler = SamplerSession(peer=peer, opening=opening, used=used, formed=used)
        group.add(sampler)
        if group not in feed.groups:
            feed.groups = [*feed.groups, group]
        return sampler

    def acknowledge(self, sampler: SamplerSession, number: int, waited: float = 0.0) -> None:
        if number <= sampler.used:
            return
        while sampler.formed < number and sampler.orders and not any(sampler.orders[0].counts):
            sampler.orders.popleft()  # Nobody waits for an empty part to be formed.
            sampler.formed += 1
        if number > sampler.formed:
            raise MillpondError(f"batch {number} cannot have been used, since it was never sent")
        feed = self._feed_of(sampler)
        if 0 < waited < _LONGEST_BELIEVED_WAIT and sampler.sent:
            # The rest of its wait was for a batch that was on its way.
            on_the_way = max(waited - sampler.starved_seconds, 0.0)
            feed.sampler_blocked_seconds += on_the_way
            feed.network_seconds += on_the_way
            sampler.round_trip = min(sampler.round_trip, self._clock() - sampler.sent[0].sent_at)
        sampler.starved_seconds = 0.0
        feed.acknowledge(sampler, number)

    def want(self, sampler: SamplerSession, number: int, gives_up: bool) -> None:
        self.acknowledge(sampler, number - 1)
        if number == sampler.used + 1:
            sampler.wants_next = sampler.is_waiting = True
            sampler.gives_up = gives_up

    def rewind(self, sampler: SamplerSession, number: int) -> None:
        self.acknowledge(sampler, number)
        self._feed_of(sampler).rewind(sampler)

    def leave(self, sampler: SamplerSession, number: int) -> None:
        self.rewind(sampler, number)
        self.end(sampler, None)

    def end(self, sampler: SamplerSession, error: Exception | None) -> None:
        """Ends a call that has not said what became of its batches."""
        self._feed_of(sampler).detach(sampler, error)

    def order(self, sampler: SamplerSession, order: Order) -> None:
        whole = (sampler.request.size or 1) // (sampler.request.length or 1) or 1
        is_sound = sum(order.counts) <= whole and math.isfinite(order.shift)
        if not (sampler.opening.in_parts and is_sound and len(sampler.orders) < MAX_PREFETCH):
            raise MillpondError('a "part" needs "in_parts", and may be no larger than its batch')
        sampler.orders.append(order)

    def note_elsewhere(
        self, sampler: SamplerSession, spare: float, lacking: float, highest: float
    ) -> None:
        if not (math.isfinite(spare + lacking) and highest < 2**128):
            raise MillpondError("the numbers of other shards must be finite")
        for store in self._feeds.draw_stores([sampler.opening.table]):
            store.note_elsewhere(spare, lacking, highest)

    def update_priorities(self, sampler: SamplerSession, keys: Array, priorities: Array) -> None:
        store = self._feeds.draw_store(sampler.opening.table, refuse_priorities)
        store.update_priorities(keys, priorities)

    def _check(self, opening: SamplerOpening) -> None:
        seat = opening.seat
        if len(opening.id) > LONGEST_NAME or (opening.used_through or 0) >= 2**62:
            raise ConfigError("a sampler's id is a UUID, and its batches count from 1")
        if opening.prefetch > MAX_PREFETCH:
            raise ConfigError(f"prefetch is at most {MAX_PREFETCH}, not {opening.prefetch}")
        has_a_name = len(seat.group) <= LONGEST_NAME and (seat.group or seat.world_size == 1)
        if not (has_a_name and seat.rank < seat.world_size):
            raise ConfigError("a group needs a short name, and ranks below its world_size")
        if seat.group and opening.in_parts:
            raise ConfigError(
                "shards cannot keep a group's samplers in step: leave group out, and have the "
                "ranks agree among themselves that each has a batch"
            )
        self._settings.check("max_streams", seat.world_size, "group", refuse_config)

    def _replace_earlier(self, feed: Feed, opening: SamplerOpening) -> None:
        seat = opening.seat
        for earlier in feed.samplers:
            if earlier.opening.id == opening.id:
                again = ServerUnavailableError("this sampler has connected again")
                if earlier.opening.call > opening.call:
                    raise again
                feed.detach(earlier, again)
            elif seat.group and earlier.opening.seat[:2] == seat[:2]:
                taken = f'another sampler is now rank {seat.rank} of "{seat.group}"'
                feed.detach(earlier, MillpondError(taken))

    def _feed_of(self, sampler: SamplerSession) -> Feed:
        return self._feeds[sampler.opening.table]
