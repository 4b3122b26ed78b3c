"""Serves a table that draws with replacement, as a window table does."""

from typing import Any

from millpond_replay.flow.feed import Feed
from millpond_replay.flow.groups import Group
from millpond_replay.flow.sessions import Clock, log
from millpond_replay.settings import ServerSettings
from millpond_replay.tables.draw_store import DrawStore
from millpond_replay.tables.requests import Shortage

TURN_SECONDS = 0.02
"""No draw begins after draws have gone on for this long, until writers have had their turn."""

_NO_SHORTAGE = Shortage("")


class DrawFeed(Feed):
    """Draws a batch for each that a sampler acknowledges, as soon as the table allows it."""

    store: DrawStore

    def __init__(self, store: DrawStore, limits: ServerSettings, clock: Clock) -> None:
        super().__init__(store, limits, clock)
        self._shortage = _NO_SHORTAGE

    def status(self) -> dict[str, Any]:
        return super().status() | {"waiting_for": self._shortage.reason}

    def serve(self, finished: bool, is_full: bool) -> None:
        self.ran_out_of_time = False
        turn_ends = self._clock() + TURN_SECONDS
        while not self.ran_out_of_time and self._serve_next_in_line(finished):
            self.ran_out_of_time = self._clock() >= turn_ends

    def settle(self, now: float, finished: bool) -> None:
        super().settle(now, finished)
        starved = next((g for g in self.groups if g.members[0].formed == g.members[0].used), None)
        shortage = (self.store.shortage(starved.request) if starved else None) or _NO_SHORTAGE
        if shortage.alarming and not self._shortage.alarming:
            log.warning("%s", shortage.reason)
        self._shortage = shortage

    def _serve_next_in_line(self, finished: bool) -> bool:
        """Says whether the line moved.

        Groups take turns, so that small batches cannot keep the limiter from a large one.
        """
        for group in self.groups:
            if group.obstacle() or (finished and not _is_out_of_step(group)):
                continue
            if reservation := self._reserve(group):
                self._send(group, reservation)
                return True
            if not (group.members[0].opening.in_parts or self._is_congested(group.members)):
                return False
        return False

    def _may_yet_fill(self, group: Group) -> bool:
        return _is_out_of_step(group) and not self.store.shortage(group.next_in_line()[2])


def _is_out_of_step(group: Group) -> bool:
    """Tells whether some members lack a batch that others have had."""
    return len({each.formed for each in group.members}) > 1
