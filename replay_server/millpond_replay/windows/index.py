"""Which windows of a ring are ready, with their priorities and ranks. All are by slot."""

import numpy as np

from millpond_core.arrays import Array
from millpond_replay.kernel import kernel
from millpond_replay.windows.sum_tree import SumTree

NOT_READY = -1.0
CANDIDATES = 4
_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class Index:
    def __init__(self, capacity: int, alpha: float, ranked: bool) -> None:
        self.ready, self.ranked = 0, ranked
        self.priorities = np.full(capacity + 1, NOT_READY, np.float32)
        self.masses = SumTree(capacity + 1)
        self.ranks = np.zeros(capacity + 1 if ranked else 1, np.float32)
        self._uniform = SumTree(capacity + 1) if ranked else None
        self._alpha = alpha
        self.raise_highest(1.0)

    @staticmethod
    def bytes_a_step(ranked: bool) -> int:
        return 17 if ranked else 9

    def raise_highest(self, priority: float) -> None:
        self.highest, self._highest_mass = priority, float(self._mass(np.array(priority)))

    def replace(self, gone: Array, ready: Array) -> None:
        """The windows at `gone` are no more, and then those at `ready` can be drawn."""
        self.ready += _replace(self.priorities, gone, ready, float(self.highest))
        self.masses.replace(gone, ready, self._highest_mass)
        if self._uniform:
            self._uniform.replace(gone, ready, 1.0)

    def load(self, slots: Array, priorities: Array, ranks: Array | None) -> None:
        """Into empty slots. A negative priority is that of a window that is not ready."""
        ready = priorities >= 0
        self.replace(slots[:0], slots[ready])
        self.update(slots[ready], priorities[ready])
        if ranks is not None:
            self.ranks[slots] = ranks

    def is_ready(self, slots: Array) -> Array:
        return np.asarray(self.priorities[slots] >= 0)

    def update(self, slots: Array, priorities: Array) -> None:
        """Of a slot that is there twice, the last counts."""
        if (highest := float(priorities.max(initial=0))) > self.highest:
            self.raise_highest(highest)
        self.priorities[slots], self.masses.leaves[slots] = priorities, self._mass(priorities)
        self.masses.refresh(slots)

    def draw_events(self, count: int, generator: np.random.Generator) -> Array:
        """Candidates come in random order, so a stable sort breaks their ties at random."""
        assert self._uniform
        candidates = self._uniform.draw(CANDIDATES * count, generator)
        return candidates[np.argsort(-self.ranks[candidates], kind="stable")[:count]]

    def top(self, count: int) -> Array:
        count, falling = min(count, self.ready), -self.priorities
        slots = np.argpartition(falling, count)[:count]
        return slots[np.argsort(falling[slots], kind="stable")]

    def _mass(self, priorities: Array) -> Array:
        with np.errstate(over="ignore"):
            mass = priorities.astype(np.float64) ** self._alpha
        return (np.minimum(np.maximum(mass, _TINY), _HUGE) * (priorities > 0)).astype(np.float32)


def compile_now() -> None:
    Index(1, 0.0, False).replace(np.zeros(0, np.int64), np.zeros(0, np.int64))


@kernel
def _replace(priorities: Array, gone: Array, ready: Array, priority: float) -> int:
    """Returns how many more windows are ready."""
    more = len(ready)
    for slot in gone:
        more -= priorities[slot] >= 0
        priorities[slot] = NOT_READY
    for slot in ready:
        priorities[slot] = priority
    return more
