"""Steps on a device, addressed by slot. Rows move as integer words, so every dtype is exact."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from millpond_core.arrays import DTYPES, Array, as_words, word_size
from millpond_core.chunk import Chunk
from millpond_core.spec import Field, Spec
from millpond_core.tree import Path

PADDING = 0
"""The slot that is never handed out and always reads as zeros."""


def grown(array: Array, size: int) -> Array:
    """`array`, with zeros added if it has fewer than `size` rows."""
    if len(array) >= size:
        return array
    return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])


class Pool:
    """Rows of some fields. It doubles as needed up to `expected` rows, then grows sparingly."""

    def __init__(self, fields: Mapping[Path, Field], device: torch.device, expected: int) -> None:
        self.size = 1
        self._fields, self._device, self._expected = fields, device, expected
        self._free = np.zeros(1, np.int64)  # a stack, so that slots in cache are used again
        self._free_count = 0
        self._words: dict[Path, torch.Tensor] = {}
        for path, field in fields.items():
            row_bytes = math.prod(field.shape) * DTYPES[field.dtype].itemsize
            word = word_size(row_bytes)
            dtype = getattr(torch, f"int{8 * word}")
            self._words[path] = torch.zeros((1, row_bytes // word), dtype=dtype, device=device)

    def take(self, count: int) -> Array:
        if count > self._free_count:
            self._grow(count - self._free_count)
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def give_back(self, slots: Array) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots[::-1]
        self._free_count += len(slots)

    def put(self, slots: Array, rows: Mapping[Path, Array]) -> None:
        if len(slots):
            index = torch.from_numpy(slots).to(self._device)
            for path, array in rows.items():
                words = torch.from_numpy(np.require(as_words(array), requirements=["A", "W"]))
                self._words[path].index_copy_(0, index, words.to(self._device))

    def get(self, slots: Array, paths: Iterable[Path]) -> dict[Path, torch.Tensor]:
        """Each field as [*slots.shape, ...]."""
        index = torch.from_numpy(slots.ravel()).to(self._device)
        gathered = {}
        for path in paths:
            field = self._fields[path]
            words = self._words[path].index_select(0, index)
            dtype = getattr(torch, field.dtype)
            typed = words.view(dtype) if words.numel() else words.to(dtype)
            gathered[path] = typed.reshape(*slots.shape, *field.shape)
        return gathered

    def _grow(self, more: int) -> None:
        ample = min(2 * self.size, self._expected + 1)
        size = max(self.size + more, ample, self.size + self.size // 8)
        for path, words in self._words.items():
            self._words[path] = larger = words.new_empty((size, words.shape[1]))
            larger[: self.size] = words[: self.size]
        fresh = np.arange(self.size, size)
        self._free, self.size = grown(self._free, size), size
        self.give_back(fresh)


class _Pair:
    """X and next_X in one pool: a step's next_X is usually the following step's X, held once."""

    def __init__(self, base: Path, following: Path, pool: Pool) -> None:
        self.paths, self._pool = (base, following), pool
        self._cells = np.zeros((1, 2), np.int64)  # by slot: where its X and its next_X are
        self._users = np.zeros(1, np.int64)  # by cell

    def put(self, slots: Array, steps: Array, chunk: Chunk, slot_count: int) -> None:
        base, sparse = self.paths[0], chunk.sparse[self.paths[1]]
        total = chunk.length * chunk.lanes
        # Sources number the chunk's X rows, and then the next_X rows that it lists.
        following = np.arange(chunk.lanes, total + chunk.lanes)
        following[sparse.steps] = np.arange(total, total + len(sparse.steps))
        sources = np.stack([steps, following[steps]], axis=1)
        users = np.bincount(sources.ravel(), minlength=total + len(sparse.steps))
        used = np.flatnonzero(users)
        cells = self._pool.take(len(used))
        own = int(np.searchsorted(used, total))
        self._pool.put(cells[:own], {base: _rows(chunk.columns[base], used[:own])})
        self._pool.put(cells[own:], {base: sparse.values[used[own:] - total]})
        self._users = grown(self._users, self._pool.size)
        self._users[cells] = users[used]
        cell_of = np.zeros(len(users), np.int64)
        cell_of[used] = cells
        self._cells = grown(self._cells, slot_count)
        self._cells[slots] = cell_of[sources]

    def get(self, slots: Array, path: Path) -> torch.Tensor:
        base = self.paths[0]
        return self._pool.get(self._cells[slots, self.paths.index(path)], [base])[base]

    def free(self, slots: Array) -> None:
        for cells in self._cells[slots].T:  # no cell is twice in one column
            self._users[cells] -= 1
            self._pool.give_back(cells[self._users[cells] == 0])


class StepStorage:
    """Every field of a spec, and the recurrent state at each lane's first step in a chunk."""

    def __init__(self, spec: Spec, device: torch.device, capacity: int) -> None:
        self._spec = spec
        self._pairs = [
            _Pair(base, following, Pool({base: spec.fields[base]}, device, capacity))
            for following, base in spec.pairs().items()
        ]
        self._pair_of = {path: pair for pair in self._pairs for path in pair.paths}
        self._plain = {p: field for p, field in spec.fields.items() if p not in self._pair_of}
        self._pool = Pool(self._plain, device, capacity)
        self._states = Pool(spec.state, device, capacity)
        self._state_cell = np.zeros(1, np.int64)

    @property
    def slot_count(self) -> int:
        return self._pool.size

    def put(self, chunk: Chunk) -> Array:
        """Stores the chunk's real steps, and returns their slots as [T, B]."""
        steps = np.flatnonzero(chunk.real)
        slots = self._pool.take(len(steps))
        self._pool.put(slots, {path: _rows(chunk.columns[path], steps) for path in self._plain})
        for pair in self._pairs:
            pair.put(slots, steps, chunk, self.slot_count)
        grid = np.full((chunk.length, chunk.lanes), PADDING)
        grid.ravel()[steps] = slots
        if self._spec.state:
            lanes = np.flatnonzero(chunk.real.any(axis=0))
            cells = self._states.take(len(lanes))
            self._states.put(cells, {path: state[lanes] for path, state in chunk.state.items()})
            self._state_cell = grown(self._state_cell, self.slot_count)
            self._state_cell[grid[chunk.real.argmax(axis=0)[lanes], lanes]] = cells
        return grid

    def get(self, slots: Array, paths: list[Path]) -> dict[Path, torch.Tensor]:
        plain = self._pool.get(slots, [path for path in paths if path in self._plain])
        return {p: plain[p] if p in plain else self._pair_of[p].get(slots, p) for p in paths}

    def has_state(self, slots: Array) -> Array:
        return np.asarray(self._state_cell[slots] != PADDING)

    def get_state(self, slots: Array) -> dict[Path, torch.Tensor]:
        if not self._spec.state:
            return {}
        return self._states.get(self._state_cell[slots], self._spec.state)

    def free(self, slots: Array) -> None:
        self._pool.give_back(slots)
        for pair in self._pairs:
            pair.free(slots)
        if self._spec.state:
            cells = self._state_cell[slots]
            self._states.give_back(cells[cells != PADDING])
            self._state_cell[slots] = PADDING


def _rows(column: Array, steps: Array) -> Array:
    """Some steps of a [T, B, ...] column, by their rising numbers t * B + b."""
    flat = column.reshape(column.shape[0] * column.shape[1], *column.shape[2:])
    return flat if len(steps) == len(flat) else flat[steps]
