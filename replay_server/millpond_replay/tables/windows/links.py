"""Which slot of a ring leads to which, and the walks along those links.

Slot 0 is PADDING. It stands for "none", and leads to itself.
"""

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.tensors.kernel import kernel, long_kernel

FIRST = 1
"""This flag marks an episode's first step, or the first after a gap."""

STARTS_A_WINDOW = 2


class Links:
    """Has an entry for each slot. `Lanes` fills them in.

    Attributes:
        following: The slot of the lane's next step, if a window may run on to that.
        preceding: The slot of the episode's previous step, which may have been overwritten since.
            This is empty unless the ring has a use for it.
        flags: The sum of the flags above that hold for the step.
    """

    def __init__(self, capacity: int, keeps_preceding: bool) -> None:
        self.following = np.zeros(capacity + 1, np.int32)
        self.preceding = np.zeros(capacity + 1 if keeps_preceding else 0, np.int32)
        self.flags = np.zeros(capacity + 1, np.uint8)

    def has(self, flag: int, slots: Array) -> Array:
        return np.asarray(self.flags[slots] & flag != 0)

    def link_backwards(self, held: Array) -> None:
        """Works `preceding` out for the slots that hold steps. It is kept up from then on."""
        self.preceding = np.zeros_like(self.following)
        following = self.following[held]
        in_one_episode = (following != 0) & ~self.has(FIRST, following)
        self.preceding[following[in_one_episode]] = held[in_one_episode]

    def forwards(self, starts: Array, count: int) -> Array:
        """Returns [N, count] slots: each start, and those that follow it."""
        slots: Array = _forwards(self.following, starts, count)
        return slots

    def backwards(self, ends: Array, count: int, oldest_slot: int) -> Array:
        """Returns the [N, count] slots that come before each of `ends`, oldest first."""
        slots: Array = _backwards(self.preceding, ends, count, oldest_slot)
        return slots

    def by_episode(self, held: Array) -> tuple[Array, Array]:
        """Sorts the slots that hold steps, which are given oldest first, into episodes.

        Returns the slots, and flags that are true where an episode or a part of one begins.
        """
        slots, begins = _by_episode(self.following, self.flags, held)
        return slots, begins


def compile_now() -> None:
    """Compiles the walks that a draw takes, so that the first does not wait for that."""
    links = Links(1, keeps_preceding=True)
    links.forwards(np.zeros(1, np.int64), 1)
    links.backwards(np.zeros(1, np.int64), 1, 1)


@kernel
def _forwards(following: Array, starts: Array, count: int) -> Array:
    """All windows advance one step at a time, so that their cache misses overlap."""
    slots = np.empty((len(starts), count), np.int64)
    for each in range(len(starts)):
        slots[each, 0] = starts[each]
    for t in range(1, count):
        for each in range(len(starts)):
            slots[each, t] = following[slots[each, t - 1]]
    return slots


@kernel
def _backwards(preceding: Array, ends: Array, count: int, oldest_slot: int) -> Array:
    capacity = len(preceding) - 1
    slots = np.zeros((len(ends), count), np.int64)
    for each in range(len(ends)):
        slot = ends[each]
        for t in range(count - 1, -1, -1):
            earlier = preceding[slot]
            # A slot that has been overwritten holds a step that is newer, not older.
            is_older = (earlier - oldest_slot) % capacity < (slot - oldest_slot) % capacity
            if earlier == 0 or not is_older:
                break
            slots[each, t] = earlier
            slot = earlier
    return slots


@long_kernel
def _by_episode(following: Array, flags: Array, held: Array) -> tuple[Array, Array]:
    slots = np.empty(len(held), np.int64)
    begins = np.zeros(len(held), np.bool_)
    is_listed = np.zeros(len(following), np.bool_)
    count = 0
    for slot in held:
        if is_listed[slot]:
            continue
        begins[count] = True
        while True:
            slots[count] = slot
            is_listed[slot] = True
            count += 1
            slot = following[slot]
            if slot == 0 or flags[slot] & FIRST or is_listed[slot]:
                break
    return slots, begins
