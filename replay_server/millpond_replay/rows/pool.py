"""Rows that are taken and given back in any order."""

from collections.abc import Mapping

import numpy as np

from millpond_core.arrays import Array
from millpond_core.spec import Field
from millpond_core.tree import Path
from millpond_replay.rows.base import Backing, grown

_FIRST_BYTES = 1 << 30


class Pool:
    """It doubles up to `expected`, then grows sparingly. On the host, where rows cost nothing
    until they are written, it starts large.
    """

    def __init__(self, fields: Mapping[Path, Field], backing: Backing, expected: int) -> None:
        self.used = 1  # slots that have ever been taken, with the padding
        self._expected, first = expected, 0
        if backing.device.type == "cpu":
            first = min(expected, _FIRST_BYTES // (64 + sum(f.nbytes for f in fields.values())))
        self.rows = backing.rows(fields, first + 1)
        self._free = np.zeros(first + 1, np.int32)  # a stack, so that slots in cache are used again
        self._free_count = 0

    def take(self, count: int) -> Array:
        again = min(count, self._free_count)
        self._free_count -= again
        slots = self._free[self._free_count : self._free_count + again][::-1].astype(np.int64)
        if count > again:
            slots = np.concatenate([slots, np.arange(self.used, self.used + count - again)])
            self.used += count - again
        if self.used > (size := self.rows.size):
            self.rows.grow(max(self.used, min(2 * size, self._expected + 1), size + size // 8))
            self._free = grown(self._free, self.rows.size)
        return slots

    def give_back(self, slots: Array) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots[::-1]
        self._free_count += len(slots)
