"""Warns when a run throws many of its steps away."""

import logging
from typing import Any

log = logging.getLogger("millpond")

MAX_STALE_SHARE = 0.05
"""A larger share of steps that are dropped as stale gets a warning."""

_MIN_UPDATES = 10  # Over fewer, one late chunk would be a large share.


class WasteWatch:
    """Judges the share of stale steps over stretches of updates, which double at each warning."""

    def __init__(self, table: str) -> None:
        self._table = table
        self._start: dict[str, Any] | None = None
        self._updates = _MIN_UPDATES

    def add(self, line: dict[str, Any]) -> None:
        """Takes each line of metrics in turn."""
        self._start = self._start or line
        if line["updates"] - self._start["updates"] < self._updates:
            return
        stale = _stale(line) - _stale(self._start)
        used = line["env_steps"] - self._start["env_steps"]
        self._start = line
        if stale > MAX_STALE_SHARE * (stale + used):
            self._updates *= 2
            log.warning(
                'table "%s" drops %.0f%% of its steps as stale, because actors make more at once '
                "than the learner can use: give each actor fewer lanes, or raise the learner's "
                "batch_size or the table's max_lag",
                self._table,
                100 * stale / (stale + used),
            )


def _stale(line: dict[str, Any]) -> int:
    return int(line["dropped_steps"].get("stale", 0))
