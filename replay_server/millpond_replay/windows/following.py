"""A field next_X of a ring, kept only for steps where it is not the following step's X."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from millpond_core.arrays import Array, as_words
from millpond_core.chunk import Chunk
from millpond_core.columns import Column
from millpond_core.compression import is_packed
from millpond_core.spec import Field
from millpond_core.tree import Path
from millpond_replay.rows.base import PADDING, Backing, rows_of
from millpond_replay.rows.pool import Pool


@dataclass
class _Tails:
    """Each lane's newest step. Its next_X has a cell until the next chunk shows it to be a copy."""

    numbers: Array
    cells: Array  # PADDING where the lane has no such step
    values: Array


class Following:
    def __init__(
        self, path: Path, base: Path, field: Field, capacity: int, backing: Backing
    ) -> None:
        self.path, self.base, self.field, self._capacity = path, base, field, capacity
        self._pool = Pool({path: field}, backing, capacity)
        self._cells = np.zeros(capacity + 1, np.int32)  # by slot
        self._tails: dict[Hashable, _Tails] = {}
        self._kept: deque[tuple[int, Array]] = deque()  # cells, of steps numbered below the int

    def append(self, writer: Hashable, chunk: Chunk, first: int) -> None:
        """The chunk's real steps are numbered from `first`."""
        head, lanes = first + chunk.steps, chunk.lanes
        while self._kept and self._kept[0][0] <= head - self._capacity:
            self._pool.give_back(self._kept.popleft()[1])
        if writer not in self._tails:
            values = np.zeros_like(chunk.columns[self.base][0])
            self._tails[writer] = _Tails(
                np.zeros(lanes, np.int64), np.zeros(lanes, np.int64), values
            )
        tails = self._tails[writer]
        self._settle(tails, chunk, first)

        steps, values = self._differing(chunk)
        cells = self._pool.take(len(steps))
        self._pool.rows.put(cells, {self.path: values})
        place = np.cumsum(chunk.real.ravel())[steps] - 1
        by_step = np.zeros(chunk.steps, np.int32)
        by_step[place] = cells
        self._set(np.arange(first, head), by_step)

        lane, last_row = steps % lanes, chunk.length - 1 - chunk.real[::-1].argmax(axis=0)
        is_tail = (steps // lanes == last_row[lane]) & ~chunk.ended.ravel()[steps]
        tails.numbers[lane[is_tail]] = first + place[is_tail]
        tails.cells[lane[is_tail]], tails.values[lane[is_tail]] = cells[is_tail], values[is_tail]
        self._keep(cells[~is_tail], head)

    def end_writer(self, writer: Hashable, head: int) -> None:
        if tails := self._tails.pop(writer, None):
            self._keep(tails.cells[tails.cells != PADDING], head)

    def patch(self, following_x: Column, slots: Array) -> None:
        """Turns X of the step after each slot's, or zeros where there is none, into next_X."""
        places = np.flatnonzero(cells := self._cells[slots].ravel())
        self._pool.rows.patch(following_x, places, cells[places], self.path)

    def has_own(self, slots: Array) -> Array:
        return np.asarray(self._cells[slots] != PADDING)

    def load(self, numbers: Array, values: Array) -> None:
        """Gives steps, by their rising numbers, a next_X of their own."""
        if len(numbers):
            cells = self._pool.take(len(numbers))
            self._pool.rows.put(cells, {self.path: values})
            self._set(numbers, cells)
            self._keep(cells, int(numbers[-1]) + 1)

    def _settle(self, tails: _Tails, chunk: Chunk, first: int) -> None:
        """Frees the cells of tails whose next_X is the X that this chunk starts their lane with."""
        lanes = np.flatnonzero((tails.cells != PADDING) & chunk.real.any(axis=0))
        if len(lanes) == 0:
            return
        arrived = chunk.columns[self.base][chunk.real.argmax(axis=0)[lanes], lanes]
        if is_packed(arrived):
            same = arrived == tails.values[lanes]
        else:
            same = (as_words(arrived) == as_words(tails.values[lanes])).all(axis=1)
        cells, numbers = tails.cells[lanes], tails.numbers[lanes]
        tails.cells[lanes] = PADDING
        alive = numbers[same & (numbers >= first - self._capacity)]
        self._set(alive, np.zeros(len(alive), np.int32))
        self._pool.give_back(cells[same])
        self._keep(cells[~same], first)

    def _differing(self, chunk: Chunk) -> tuple[Array, Array]:
        """The real steps, as t * B + b, whose next_X no following step holds; and their values."""
        sparse, lanes = chunk.sparse[self.path], chunk.lanes
        listed = np.full(chunk.real.size, -1)
        listed[sparse.steps] = np.arange(len(sparse.steps))
        unlinked = chunk.ended | ~np.roll(chunk.real, -1, axis=0)
        steps = np.flatnonzero(chunk.real.ravel() & ((listed >= 0) | unlinked.ravel()))
        values, unlisted = sparse.values[listed[steps]], listed[steps] < 0
        values[unlisted] = rows_of(chunk.columns[self.base], steps[unlisted] + lanes)
        return steps, values

    def _set(self, numbers: Array, cells: Array) -> None:
        self._cells[numbers % self._capacity + 1] = cells

    def _keep(self, cells: Array, below: int) -> None:
        if len(cells):
            self._kept.append((below, cells))
