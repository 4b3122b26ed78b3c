"""Keeps a window table from having so many lanes that it overwrites windows before they fill.

A window needs `window` steps of one lane, and meanwhile every other lane writes as many. If the
ring goes round in that time, only the short windows at the ends of episodes are ever drawn.
"""

import logging
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from millpond_replay.tables.windows.lanes import Lanes
from millpond_replay.tables.windows.settings import WindowSettings

log = logging.getLogger("millpond")

_SILENT_LAPS = 16  # A writer stops counting once the ring has gone round this often without it.
_LEAST_READY_SHARE = 0.75


class _Writer(NamedTuple):
    lanes: int
    heard_at: int  # The table had stored this many steps then.


class Crowding:
    """Counts the lanes of the writers whose windows are waiting for steps."""

    def __init__(self, table: str, settings: WindowSettings) -> None:
        self._table = table
        self._capacity = settings.capacity
        self._window = settings.window
        self._writers: dict[Hashable, _Writer] = {}  # The one heard from longest ago is first.
        # Where only some steps begin a window, few that are ready is no sign of crowding.
        self._may_warn = settings.stride == 1 and settings.episode_ends != "drop"

    def note_writer(self, writer: Hashable, lanes: Lanes, inserted: int) -> None:
        """Counts a writer that has just written, unless all its episodes have ended."""
        self.forget(writer)
        if self._window == 1 or not np.count_nonzero(lanes.linked):
            return
        self._writers[writer] = _Writer(lanes.count, inserted)
        # Writers that have long been silent are forgotten, the longest silent first.
        while (
            inserted - next(iter(self._writers.values())).heard_at > _SILENT_LAPS * self._capacity
        ):
            self.forget(next(iter(self._writers)))

    def forget(self, writer: Hashable) -> None:
        self._writers.pop(writer, None)

    def objection(self, lanes: int, expected: Mapping[str, int]) -> str | None:
        """Says why a new writer cannot join, beside the `expected` ones and their lanes."""
        others = {writer: each.lanes for writer, each in self._writers.items()}
        others.update(expected.items())
        total = lanes + sum(others.values())
        if (self._window - 1) * total < self._capacity:
            return None
        whose = f", {lanes} of this writer and {total - lanes} of others," if total > lanes else ""
        return (
            f'{total} lanes{whose} would overwrite their windows in table "{self._table}" before '
            f"those had {self._window} steps: raise its capacity to {self._window * total} or more"
        )

    def note_ready(self, ready: int, held: int) -> None:
        """Warns, once, if too few of a full ring's steps begin a window that can be drawn."""
        is_full = held == self._capacity
        if not (self._may_warn and is_full) or ready >= _LEAST_READY_SHARE * self._capacity:
            return
        self._may_warn = False
        log.warning(
            'only %.0f%% of the steps of table "%s" begin a window that has filled, so its batches '
            "have too many ends of episodes: raise its capacity, or write fewer lanes",
            100 * ready / self._capacity,
            self._table,
        )
