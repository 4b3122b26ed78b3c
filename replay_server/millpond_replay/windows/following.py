"""A field next_X of a ring, kept only for steps where it is not the following step's X."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from millpond_core.arrays import DTYPES, Array, as_words
from millpond_core.chunk import Chunk
from millpond_core.spec import Field
from millpond_core.tree import Path
from millpond_replay.rows import PADDING, Pool, rows_of


@dataclass
class _Tails:
    """Each lane's newest step. Its next_X has a cell until the next chunk shows it to be a copy."""

    numbers: Array
    cells: Array  # PADDING where the lane has no such step
    values: Array


class Following:
    def __init__(
        self, path: Path, base: Path, field: Field, capacity: int, device: torch.device
    ) -> None:
        self.path, self.base, self.field, self._capacity = path, base, field, capacity
        self._pool = Pool({path: field}, device, capacity)
        self._cells = torch.zeros(capacity + 1, dtype=torch.int32, device=device)  # by slot
        self._tails: dict[Hashable, _Tails] = {}
        self._kept: deque[tuple[int, Array]] = deque()  # cells, of steps numbered below the int

    def append(self, writer: Hashable, chunk: Chunk, first: int) -> None:
        """The chunk's real steps are numbered from `first`."""
        head, lanes = first + chunk.steps, chunk.lanes
        while self._kept and self._kept[0][0] <= head - self._capacity:
            self._pool.give_back(self._kept.popleft()[1])
        if writer not in self._tails:
            values = np.zeros((lanes, *self.field.shape), DTYPES[self.field.dtype])
            self._tails[writer] = _Tails(
                np.zeros(lanes, np.int64), np.zeros(lanes, np.int64), values
            )
        tails = self._tails[writer]
        self._settle(tails, chunk, first)

        steps, values = self._differing(chunk)
        cells = self._pool.take(len(steps))
        self._pool.put(cells, {self.path: values})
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

    def gather(self, slots: Tensor, following_x: Tensor) -> Tensor:
        """`following_x` is X of the step after each slot's, or zeros where there is none."""
        if following_x.numel() == 0:
            return following_x
        cells = self._cells[slots]
        own = self._pool.get(cells, [self.path])[self.path]
        # As bytes, because `where` does not take every dtype.
        own, other = (x.view(*slots.shape, -1).view(torch.uint8) for x in (own, following_x))
        chosen = torch.where((cells != PADDING)[..., None], own, other)
        return chosen.view(following_x.dtype).view(following_x.shape)

    def has_own(self, slots: Tensor) -> Tensor:
        return self._cells[slots] != PADDING

    def load(self, numbers: Array, values: Array) -> None:
        """Gives steps, by their rising numbers, a next_X of their own."""
        if len(numbers):
            cells = self._pool.take(len(numbers))
            self._pool.put(cells, {self.path: values})
            self._set(numbers, cells.astype(np.int32))
            self._keep(cells, int(numbers[-1]) + 1)

    def _settle(self, tails: _Tails, chunk: Chunk, first: int) -> None:
        """Frees the cells of tails whose next_X is the X that this chunk starts their lane with."""
        lanes = np.flatnonzero((tails.cells != PADDING) & chunk.real.any(axis=0))
        if len(lanes) == 0:
            return
        arrived = chunk.columns[self.base][chunk.real.argmax(axis=0)[lanes], lanes]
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
        slots = torch.from_numpy(numbers % self._capacity + 1).to(self._cells.device)
        self._cells.index_copy_(0, slots, torch.from_numpy(cells).to(self._cells.device))

    def _keep(self, cells: Array, below: int) -> None:
        if len(cells):
            self._kept.append((below, cells))
