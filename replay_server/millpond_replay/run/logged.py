"""The recent means of the numbers that the actors' environments log."""

import math
from collections import deque
from collections.abc import Mapping

from millpond_core.system.run_info import RECENT_EPISODES, Total

MOST_NAMES = 1024
LONGEST_NAME = 256


class LoggedMeans:
    """Averages each name over its newest chunks, going back until those have 100 samples.

    So an entry that comes once an episode covers about the episodes that the mean return does.
    Names beyond the limits are ignored, since each takes memory and becomes a label in Prometheus.

    Attributes:
        means: The mean of each name. It is replaced whole, so any thread may read it.
    """

    def __init__(self) -> None:
        self.means: dict[str, float] = {}
        self._recent: dict[str, deque[Total]] = {}

    def add(self, totals: Mapping[str, Total]) -> None:
        """Takes one chunk's totals."""
        changed = {}
        for name, total in totals.items():
            has_room = name in self._recent or len(self._recent) < MOST_NAMES
            is_sound = total.samples and math.isfinite(total.sum) and len(name) <= LONGEST_NAME
            if not (has_room and is_sound):
                continue
            recent = self._recent.setdefault(name, deque())
            recent.append(total)
            samples = sum(each.samples for each in recent)
            while samples - recent[0].samples >= RECENT_EPISODES:
                samples -= recent.popleft().samples
            changed[name] = sum(each.sum for each in recent) / samples
        if changed:
            self.means = self.means | changed
