"""Serves a table that draws with replacement, as a window table does."""

from functools import partial
from typing import Any

from millpond_core.errors import MillpondError
from millpond_replay.flow.feed import CONGESTED, Feed
from millpond_replay.flow.sessions import Clock, SamplerSession, log, on_failure
from millpond_replay.settings import ServerSettings
from millpond_replay.tables.store import Shortage, Store

TURN_SECONDS = 0.02
"""No draw begins after draws have gone on for this long, until writers have had their turn."""

_NO_SHORTAGE = Shortage("")
_VISIT_SECONDS = 5.0


class DrawFeed(Feed):
    """A batch is never recalled, and another is drawn for each that a sampler uses."""

    def __init__(self, store: Store, limits: ServerSettings, clock: Clock) -> None:
        super().__init__(store, limits)
        self._clock = clock
        self._shortage = _NO_SHORTAGE
        self._visitors: dict[str, float] = {}

    def status(self) -> dict[str, Any]:
        visitors = sum(at > self._clock() - _VISIT_SECONDS for at in self._visitors.values())
        samplers = len(self.samplers) + visitors
        return super().status() | {"waiting_for": self._shortage.reason, "samplers": samplers}

    def use(self, sampler: SamplerSession) -> None:
        if not sampler.prefetched:
            raise MillpondError('"used" is for a batch that has been sent')
        self._consume_oldest(sampler)

    def note_visitor(self, sampler_id: str) -> None:
        """Counts a sampler of several shards for a while, since it has no call that stays open."""
        now = self._clock()
        recent = {id: at for id, at in self._visitors.items() if at > now - _VISIT_SECONDS}
        self._visitors = recent | {sampler_id: now}

    def serve(self, now: float, finished: bool) -> None:
        self._note_congestion()
        self.ran_out_of_time = False
        turn_ends = self._clock() + TURN_SECONDS
        while not (finished or self.ran_out_of_time) and self._serve_next_in_line():
            self.ran_out_of_time = self._clock() >= turn_ends
        for sampler in [each for each in self.samplers if each.take]:
            self._answer_take(sampler, now, finished)
        self._note_shortage()

    def _serve_next_in_line(self) -> bool:
        """Says whether the line moved.

        Samplers take turns, so that small batches cannot keep the limiter from a large one.
        """
        in_line = (each for each in self.samplers if each.can_prefetch and not each.congested)
        sampler = next(in_line, None)
        if sampler is None:
            return False
        with on_failure(partial(self.detach, sampler)):
            if not self._send_batch(sampler):
                return False
            if sampler.opening.seat:
                self._grant(sampler)
            self._move_to_back(sampler)
        return True

    def _answer_take(self, sampler: SamplerSession, now: float, finished: bool) -> None:
        take = sampler.take
        assert take
        if sampler.next_batch and sampler.next_batch.id == take.batch_id:
            self.use(sampler)
            sampler.peer.taken()
        elif sampler.next_batch:
            sampler.peer.again()
        elif finished:
            self.detach(sampler, None)
        elif now >= take.deadline:
            out_of_turn = f'table "{self.store.name}" is waiting to serve another sampler first'
            otherwise = Shortage(CONGESTED if sampler.congested else out_of_turn)
            shortage = self.store.shortage(sampler.request) or otherwise
            sampler.peer.starved(f"{shortage.reason}; {len(self.writers)} writers are connected")
        else:
            return
        sampler.take = None

    def _note_shortage(self) -> None:
        """Keeps for the status why the first sampler with no batch has none."""
        starved = next((each for each in self.samplers if not each.prefetched), None)
        shortage = (self.store.shortage(starved.request) if starved else None) or _NO_SHORTAGE
        if shortage.alarming and not self._shortage.alarming:
            log.warning("%s", shortage.reason)
        self._shortage = shortage
