"""Rows that are taken and given back in any order."""

from collections.abc import Mapping

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath
from millpond_replay.tables.rows.base import Backing, grown

_FIRST_HOST_BYTES = 1 << 30


class Pool:
    """Hands out slots of `rows`, which it doubles up to `expected` and then grows sparingly.

    On the host, where rows cost nothing until they are written, it starts large.

    Attributes:
        peak: The most slots that have been out at once. They are the slots from 1 to `peak`.
    """

    def __init__(self, fields: Mapping[KeyPath, Field], backing: Backing, expected: int) -> None:
        self.peak = 0
        self._expected = expected
        size = 0
        if backing.device.type == "cpu":
            row_bytes = 64 + sum(field.nbytes for field in fields.values())
            size = min(expected, _FIRST_HOST_BYTES // row_bytes)
        self.rows = backing.rows(fields, size + 1)
        # Free slots are a stack, so that those that are still in the cache are used again.
        self._free = np.zeros(size + 1, np.int32)
        self._free_count = 0

    def take(self, count: int) -> Array:
        """Returns `count` slots that are not in use."""
        reused = min(count, self._free_count)
        self._free_count -= reused
        slots = self._free[self._free_count : self._free_count + reused][::-1].astype(np.int64)
        if count == reused:
            return slots
        fresh = np.arange(self.peak + 1, self.peak + 1 + count - reused)
        self.peak += len(fresh)
        size = self.rows.size
        if self.peak >= size:
            doubled = min(2 * size, self._expected + 1)
            self.rows.grow(max(self.peak + 1, doubled, size + size // 8))
            self._free = grown(self._free, self.rows.size)
        return np.concatenate([slots, fresh])

    def give_back(self, slots: Array) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots[::-1]
        self._free_count += len(slots)
