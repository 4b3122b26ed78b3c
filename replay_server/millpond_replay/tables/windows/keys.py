"""A window's key: the number of its first step, under the epoch in which that step was stored.

The epoch changes each time a server starts. A server that was killed stores new steps under numbers
that it has used before, and the epoch keeps their keys from being the same too.

A key has 46 bits of step number, and above those 11 bits of epoch. Six more have the shard, and the
top bit is zero.
"""

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.system.shard import SHARD_BIT

_NUMBER_BITS = 46


class Keys:
    def __init__(self) -> None:
        self._epochs = {0: 0}  # Each epoch is under the number of its first step, in rising order.

    def begin(self, epoch: int, first: int, shard: int = 0) -> None:
        """Starts an epoch with the step of number `first`. The shard is a part of the epoch."""
        self._epochs[first] = epoch | shard << (SHARD_BIT - _NUMBER_BITS)

    def move_to(self, shard: int) -> None:
        """Gives the steps so far the keys of this shard."""
        for first, epoch in self._epochs.items():
            self.begin(epoch % (1 << SHARD_BIT - _NUMBER_BITS), first, shard)

    def since(self, oldest: int) -> list[tuple[int, int]]:
        """Returns the epochs of the steps from `oldest` on, each after its first number.

        The earliest of them is said to start at 0.
        """
        earliest = max(first for first in self._epochs if first <= oldest)
        later = [(first, epoch) for first, epoch in self._epochs.items() if first > earliest]
        return [(0, self._epochs[earliest]), *later]

    def of(self, numbers: Array) -> Array:
        """Returns the keys of the windows that start at these steps."""
        keys = numbers + (self._epochs[0] << _NUMBER_BITS)
        for first, epoch in self._epochs.items():
            if first:
                keys = np.where(numbers >= first, numbers + (epoch << _NUMBER_BITS), keys)
        return keys

    def numbers(self, keys: Array) -> Array:
        """Undoes `of`. The number is -1 for a key that this table cannot have given out."""
        numbers = keys & (1 << _NUMBER_BITS) - 1
        numbers[self.of(numbers) != keys] = -1
        return numbers
