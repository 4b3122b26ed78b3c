"""Finds the values of an `Overlap` that turn out, a chunk later, to be copies."""

import numpy as np

from millpond_core.data.arrays import Array, constant
from millpond_core.data.chunk import Chunk, Sparse
from millpond_core.data.compression import is_packed
from millpond_core.data.placed import Placed, assign, beside, picked, rows_differ
from millpond_core.tensors.kernel import kernel


class Tails:
    """The newest step of each of a writer's lanes, with its next_X or its later frames.

    That value is stored until the lane's next chunk shows it to be a copy. Otherwise a writer of
    one step a chunk would have every observation stored twice.
    """

    def __init__(self, like: Placed) -> None:
        self._numbers = np.full(like.shape[1], -1)  # A lane whose episode has ended has -1.
        self._values = picked(like[0], np.arange(like.shape[1]))

    def continued_by(self, chunk: Chunk, base: Placed) -> Array:
        """Returns the numbers of the tails whose value is their lane's next step of `base`."""
        numbers, times, lanes = _take_continued(self._numbers, chunk.real)
        arrived = picked(base, times, lanes)
        self._values = beside(self._values, arrived)  # A writer's chunks may be in several places.
        remembered = picked(self._values, lanes)
        if is_packed(arrived):
            return np.asarray(numbers[arrived == remembered])
        if isinstance(arrived, np.ndarray) and arrived.tobytes() == remembered.tobytes():
            return numbers
        return np.asarray(numbers[~rows_differ(arrived, remembered)])

    def note(self, chunk: Chunk, own: Sparse, first_number: int) -> None:
        """Finds the new tails among the chunk's steps that have a value of their own."""
        places = chunk.places(own.steps)
        lanes, among_own = _note(
            self._numbers, own.steps, places, first_number, chunk.real, chunk.ended
        )
        assign(self._values, lanes, picked(own.values, among_own))

    def forget(self, numbers: Array) -> None:
        """Keeps the values of these steps from being taken for copies, since they have changed."""
        self._numbers[np.isin(self._numbers, numbers)] = -1


def compile_now() -> None:
    """Compiles the loops, so that the first chunk does not wait for that."""
    numbers = np.zeros(1, np.int64)
    never = constant((1, 1), False, "bool")
    _take_continued(numbers, never)
    _note(numbers, numbers[:0], numbers[:0], 0, never, never)


@kernel
def _take_continued(tails: Array, real: Array) -> tuple[Array, Array, Array]:
    """Removes the tails of the lanes that have a real step.

    Returns the number of each, and the time and the lane of the step that follows it.
    """
    numbers = np.empty(len(tails), np.int64)
    times = np.empty(len(tails), np.int64)
    lanes = np.empty(len(tails), np.int64)
    count = 0
    for b in range(len(tails)):
        t = 0
        while t < len(real) and not real[t, b]:
            t += 1
        if tails[b] >= 0 and t < len(real):
            numbers[count] = tails[b]
            times[count] = t
            lanes[count] = b
            tails[b] = -1
            count += 1
    return numbers[:count], times[:count], lanes[:count]


@kernel
def _note(
    tails: Array, steps: Array, places: Array, first_number: int, real: Array, ended: Array
) -> tuple[Array, Array]:
    """Notes those of `steps` that are their lane's last, and do not end an episode.

    Returns their lanes, and where they stand in `steps`.
    """
    lanes = np.empty(len(tails), np.int64)
    found = np.empty(len(tails), np.int64)
    count = 0
    for each in range(len(steps)):
        t, b = divmod(steps[each], len(tails))
        later = t + 1
        while later < len(real) and not real[later, b]:
            later += 1
        if later == len(real) and not ended[t, b]:
            tails[b] = first_number + places[each]
            lanes[count] = b
            found[count] = each
            count += 1
    return lanes[:count], found[:count]
