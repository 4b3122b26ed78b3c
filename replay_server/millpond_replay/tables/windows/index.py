"""Which windows of a ring are ready, with their priorities and ranks.

A window is known here by the slot of its first step.
"""

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.priorities import NOT_GIVEN
from millpond_core.tensors.kernel import kernel
from millpond_replay.tables.windows.sum_tree import SumTree

NOT_READY = -1.0
"""The priority of a slot where no ready window starts."""

_CANDIDATES_PER_EVENT = 4
_TINY = float(np.finfo(np.float32).tiny)
_HUGE = float(np.finfo(np.float32).max)


class Index:
    """A window's mass is its priority to the power of alpha. Draws are in proportion to mass.

    Attributes:
        ready: How many windows are ready.
        ranked: Whether the table has a scorer, which gives the `ranks`.
        highest: The highest priority so far, which a new window gets unless its writer gave one.
        given: By slot, the first priority that a writer gave, or `NOT_GIVEN`. It is None until any
            writer has given one.
    """

    def __init__(self, capacity: int, alpha: float, ranked: bool) -> None:
        self.ready = 0
        self.ranked = ranked
        self.priorities = np.full(capacity + 1, NOT_READY, np.float32)
        self.masses = SumTree(capacity + 1)
        self.ranks = np.zeros(capacity + 1 if ranked else 1, np.float32)
        self.given: Array | None = None
        self._uniform = SumTree(capacity + 1) if ranked else None
        self._alpha = float(alpha)
        self.raise_highest(1.0)

    @staticmethod
    def bytes_per_step(ranked: bool) -> int:
        """A priority and a rank take 4 bytes each, and each of the trees a little over 4."""
        return 17 if ranked else 9

    def raise_highest(self, priority: float) -> None:
        self.highest = priority
        self._highest_mass = _mass(float(priority), self._alpha)

    def note_given(self, slots: Array, priorities: Array | None) -> None:
        """Keeps the first priorities of new steps, for when their windows are ready."""
        if self.given is None and priorities is not None:
            self.given = np.full_like(self.priorities, NOT_GIVEN)
        if self.given is not None:
            self.given[slots] = NOT_GIVEN if priorities is None else priorities

    def replace(self, gone: Array, ready: Array) -> None:
        """Removes the windows at `gone`, and then adds those at `ready`."""
        self.ready += _replace(self.priorities, gone, ready, float(self.highest))
        self.masses.replace(gone, ready, self._highest_mass)
        if self._uniform:
            self._uniform.replace(gone, ready, 1.0)
        if self.given is not None:
            chosen = ready[self.given[ready] != NOT_GIVEN]
            self.update(chosen, self.given[chosen])

    def load(self, slots: Array, priorities: Array, ranks: Array | None) -> None:
        """Fills empty slots from a snapshot. A window of negative priority is not ready."""
        ready = priorities >= 0
        self.replace(slots[:0], slots[ready])
        self.update(slots[ready], priorities[ready])
        if ranks is not None:
            self.ranks[slots] = ranks

    def find(self, numbers: Array, oldest: int, head: int) -> tuple[Array, Array]:
        """Returns the slots of the ready windows among these steps, and a mask of those steps."""
        return _find(self.priorities, numbers, oldest, head)

    def update(self, slots: Array, priorities: Array) -> None:
        """Sets the priorities of ready windows. Of a slot that is there twice, the last counts."""
        highest = _update(self.priorities, self.masses.leaves, slots, priorities, self._alpha)
        if highest > self.highest:
            self.raise_highest(highest)
        self.masses.refresh(slots)

    def describe(self, slots: Array, beta: float) -> dict[str, Array]:
        """Returns the priority, the probability and the importance weight of these windows."""
        masses = self.masses
        found = _describe(self.priorities, masses.leaves, masses.total or 1.0, slots, float(beta))
        return dict(zip(("priority", "probability", "weight"), found, strict=True))

    def draw_events(self, count: int, generator: np.random.Generator) -> Array:
        """Draws candidates uniformly, and returns the slots of the `count` best ranked.

        They come in random order, so a stable sort breaks their ties at random.
        """
        assert self._uniform
        candidates = self._uniform.draw(_CANDIDATES_PER_EVENT * count, generator)
        return candidates[np.argsort(-self.ranks[candidates], kind="stable")[:count]]

    def top(self, count: int) -> Array:
        """Returns the slots of up to `count` windows of highest priority, highest first."""
        count = min(count, self.ready)
        falling = -self.priorities
        slots = np.argpartition(falling, count)[:count]
        return slots[np.argsort(falling[slots], kind="stable")]


def compile_now() -> None:
    """Compiles the loops, so that the first chunk does not wait for that."""
    index = Index(1, 0.0, False)
    slots = np.zeros(0, np.int64)
    index.replace(slots, slots)
    index.find(slots, 0, 0)
    index.update(slots, np.zeros(0, np.float32))
    index.describe(slots, 0.0)


@kernel
def _mass(priority: float, alpha: float) -> float:
    """A mass is zero only if its priority is, and is always a finite float32."""
    if priority <= 0:
        return 0.0
    return float(np.float32(min(max(priority**alpha, _TINY), _HUGE)))


@kernel
def _find(priorities: Array, numbers: Array, oldest: int, head: int) -> tuple[Array, Array]:
    slots = np.empty(len(numbers), np.int64)
    is_ready = np.empty(len(numbers), np.bool_)
    count = 0
    for each in range(len(numbers)):
        slots[count] = numbers[each] % (len(priorities) - 1) + 1
        is_ready[each] = oldest <= numbers[each] < head and priorities[slots[count]] >= 0
        count += is_ready[each]
    return slots[:count], is_ready


@kernel
def _update(priorities: Array, masses: Array, slots: Array, given: Array, alpha: float) -> float:
    """Returns the highest of the priorities that are given."""
    highest = 0.0
    for each in range(len(slots)):
        priorities[slots[each]] = given[each]
        masses[slots[each]] = _mass(np.float64(given[each]), alpha)
        highest = max(highest, given[each])
    return highest


@kernel
def _describe(
    priorities: Array, masses: Array, total: float, slots: Array, beta: float
) -> tuple[Array, Array, Array]:
    priority = np.empty(len(slots), np.float32)
    probability = np.empty(len(slots), np.float32)
    weight = np.ones(len(slots), np.float32)
    least = np.inf
    for each in range(len(slots)):
        priority[each] = priorities[slots[each]]
        probability[each] = masses[slots[each]] / total
        least = min(least, masses[slots[each]])
    for each in range(len(slots)):
        if beta and masses[slots[each]] > least:
            # This is (N * probability) ** -beta over its largest value, in which N cancels.
            weight[each] = (masses[slots[each]] / least) ** -beta
    return priority, probability, weight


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
