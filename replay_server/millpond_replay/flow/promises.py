"""The leases that a table counts on, with totals that cost nothing to read."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from millpond_replay.flow.sessions import Lease

T = TypeVar("T")


class Promises:
    """A lease must not change while it is here: discard it, change it, and add it again.

    Attributes:
        steps: The steps that all of them promise.
        shapes: How many there are of each number of lanes and length.
        versions: The steps that they promise of each policy version.
        soonest_end: No lease ends before this time.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.shapes: Counter[tuple[int, int]] = Counter()
        self.versions: Counter[int] = Counter()
        self.soonest_end = math.inf
        self._leases: set[Lease] = set()

    def __iter__(self) -> Iterator[Lease]:
        return iter(self._leases)

    def __contains__(self, lease: Lease) -> bool:
        return lease in self._leases

    def add(self, lease: Lease) -> None:
        self._leases.add(lease)
        self.steps += lease.lanes * lease.length
        self.shapes[lease.lanes, lease.length] += 1
        self.versions[lease.version] += lease.lanes * lease.length
        self.soonest_end = min(self.soonest_end, lease.ends_at)

    def discard(self, lease: Lease) -> bool:
        """Says whether the lease was here."""
        if lease not in self._leases:
            return False
        self._leases.remove(lease)
        self.steps -= lease.lanes * lease.length
        _count_less(self.shapes, (lease.lanes, lease.length), 1)
        _count_less(self.versions, lease.version, lease.lanes * lease.length)
        return True


def _count_less(counts: Counter[T], key: T, by: int) -> None:
    counts[key] -= by
    if not counts[key]:
        del counts[key]
