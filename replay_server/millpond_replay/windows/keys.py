"""A window's key: the number of its first step, under the epoch in which that step was stored.

From the top: the sign and six bits for a shard, all zero; 11 bits of epoch; 46 of step number.
"""

import numpy as np

from millpond_core.arrays import Array

EPOCHS = 1 << 11
_NUMBER_BITS = 46


class Keys:
    def __init__(self) -> None:
        self._epochs = {0: 0}  # by the number of its first step, rising

    def begin(self, epoch: int, first: int) -> None:
        self._epochs[first] = epoch

    def since(self, oldest: int) -> list[tuple[int, int]]:
        """The first numbers and the epochs that cover the steps from `oldest` on."""
        covering = max(first for first in self._epochs if first <= oldest)
        return [
            (first * (first > covering), e)
            for first, e in self._epochs.items()
            if first >= covering
        ]

    def of(self, numbers: Array) -> Array:
        keys = numbers + (self._epochs[0] << _NUMBER_BITS)
        for first, epoch in list(self._epochs.items())[1:]:
            keys = np.where(numbers >= first, numbers + (epoch << _NUMBER_BITS), keys)
        return keys

    def numbers(self, keys: Array) -> Array:
        """-1 for a key that this table cannot have given out."""
        numbers = keys & (1 << _NUMBER_BITS) - 1
        numbers[self.of(numbers) != keys] = -1
        return numbers
