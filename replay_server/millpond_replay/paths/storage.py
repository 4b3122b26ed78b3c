"""A path table's steps on its device, in slots that are freed in any order."""

import numpy as np

from millpond_core.arrays import Array
from millpond_core.chunk import Chunk
from millpond_core.columns import Column
from millpond_core.spec import Spec
from millpond_core.tree import Path
from millpond_replay.rows.base import PADDING, Backing, grown, rows_of
from millpond_replay.rows.pool import Pool


class _Pair:
    """X and next_X in one pool: a step's next_X is usually the following step's X, held once."""

    def __init__(self, base: Path, following: Path, pool: Pool) -> None:
        self.paths, self._pool = (base, following), pool
        self._cells = np.zeros((1, 2), np.int32)  # by slot: where its X and its next_X are
        self._users = np.zeros(1, np.int8)  # by cell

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
        self._pool.rows.put(cells[:own], {base: rows_of(chunk.columns[base], used[:own])})
        self._pool.rows.put(cells[own:], {base: sparse.values[used[own:] - total]})
        self._users = grown(self._users, self._pool.rows.size)
        self._users[cells] = users[used]
        cell_of = np.zeros(len(users), np.int64)
        cell_of[used] = cells
        self._cells = grown(self._cells, slot_count)
        self._cells[slots] = cell_of[sources]

    def get(self, slots: Array, path: Path) -> Column:
        base = self.paths[0]
        return self._pool.rows.get(self._cells[slots, self.paths.index(path)], [base])[base]

    def free(self, slots: Array) -> None:
        for cells in self._cells[slots].T:  # no cell is twice in one column
            self._users[cells] -= 1
            self._pool.give_back(cells[self._users[cells] == 0])


class StepStorage:
    """Every field of a spec, and the recurrent state at each lane's first step in a chunk."""

    def __init__(self, spec: Spec, backing: Backing, capacity: int) -> None:
        self._spec, self.backing = spec, backing
        self._pairs = [
            _Pair(base, following, Pool({base: spec.fields[base]}, backing, capacity))
            for following, base in spec.pairs.items()
        ]
        self._pair_of = {path: pair for pair in self._pairs for path in pair.paths}
        self._plain = {p: field for p, field in spec.fields.items() if p not in self._pair_of}
        self._pool = Pool(self._plain, backing, capacity)
        self._states = Pool(spec.state, backing, capacity)
        self._state_cell = np.zeros(1, np.int32)

    @property
    def slot_count(self) -> int:
        return self._pool.rows.size

    def put(self, chunk: Chunk) -> Array:
        """Stores the chunk's real steps, and returns their slots as [T, B]."""
        chunk, slots = chunk.packed_as(self.backing.packed), self._pool.take(chunk.steps)
        self._pool.rows.put(slots, {path: chunk.rows(path) for path in self._plain})
        for pair in self._pairs:
            pair.put(slots, np.flatnonzero(chunk.real), chunk, self.slot_count)
        if chunk.skips:
            grid = np.zeros(chunk.real.shape, np.int64)
            grid[chunk.real] = slots
        else:
            grid = slots.reshape(chunk.real.shape)
        if chunk.state:
            lanes = np.flatnonzero(chunk.real.any(axis=0))
            firsts = grid[chunk.real.argmax(axis=0)[lanes], lanes]
            self.put_states(firsts, {path: state[lanes] for path, state in chunk.state.items()})
        self.backing.flush()
        return grid

    def put_states(self, slots: Array, states: dict[Path, Array]) -> None:
        if states:
            self._state_cell = grown(self._state_cell, self.slot_count)
            self._state_cell[slots] = cells = self._states.take(len(slots))
            self._states.rows.put(cells, states)

    def get(self, slots: Array, paths: list[Path]) -> dict[Path, Column]:
        plain = self._pool.rows.get(slots, [path for path in paths if path in self._plain])
        return {p: plain[p] if p in plain else self._pair_of[p].get(slots, p) for p in paths}

    def has_state(self, slots: Array) -> Array:
        return np.asarray(self._state_cell[slots] != PADDING)

    def get_state(self, slots: Array) -> dict[Path, Column]:
        if not self._spec.state:
            return {}
        return self._states.rows.get(self._state_cell[slots], self._spec.state)

    def free(self, slots: Array) -> None:
        self._pool.give_back(slots)
        for pair in self._pairs:
            pair.free(slots)
        if self._spec.state:
            cells = self._state_cell[slots]
            self._states.give_back(cells[cells != PADDING])
            self._state_cell[slots] = PADDING
