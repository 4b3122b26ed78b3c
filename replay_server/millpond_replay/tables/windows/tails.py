"""Finds the values of next_X that turn out, a chunk later, to be copies."""

import numpy as np

from millpond_core.data.arrays import Array, as_words
from millpond_core.data.chunk import Chunk, Sparse
from millpond_core.data.compression import is_packed
from millpond_core.data.tree import KeyPath


class Tails:
    """The newest step of each of a writer's lanes, with its next_X.

    That value is stored until the lane's next chunk shows it to be a copy. Otherwise a writer of
    one step a chunk would have every observation stored twice.
    """

    def __init__(self, like: Array) -> None:
        self._numbers = np.full(like.shape[1], -1)  # A lane whose episode has ended has -1.
        self._values = np.zeros_like(like[0])

    def continued_by(self, chunk: Chunk, base: KeyPath) -> Array:
        """Returns the numbers of the tails whose next_X is the X that the chunk goes on with."""
        lanes = np.flatnonzero((self._numbers >= 0) & chunk.real.any(axis=0))
        arrived = chunk.columns[base][chunk.real.argmax(axis=0)[lanes], lanes]
        if is_packed(arrived):
            same = arrived == self._values[lanes]
        else:
            same = (as_words(arrived) == as_words(self._values[lanes])).all(axis=1)
        numbers: Array = self._numbers[lanes[same]]
        self._numbers[lanes] = -1
        return numbers

    def note(self, chunk: Chunk, own: Sparse, first_number: int) -> None:
        """Finds the new tails among the chunk's steps that have a next_X of their own."""
        time, lane = np.divmod(own.steps, chunk.lanes)
        last_real_time = chunk.length - 1 - chunk.real[::-1].argmax(axis=0)
        is_tail = (time == last_real_time[lane]) & ~chunk.ended[time, lane]
        places = chunk.places(own.steps[is_tail])
        self._numbers[lane[is_tail]] = first_number + places
        self._values[lane[is_tail]] = own.values[is_tail]
