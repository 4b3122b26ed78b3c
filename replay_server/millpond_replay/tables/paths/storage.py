"""A path table's steps on its device, in slots that are freed in any order."""

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.batch import Column
from millpond_core.data.chunk import Chunk
from millpond_core.data.placed import picked
from millpond_core.data.spec import Spec
from millpond_core.data.tree import KeyPath
from millpond_replay.tables.rows.base import PADDING, Backing, grown
from millpond_replay.tables.rows.next_field import NextField, dense_fields, is_followed
from millpond_replay.tables.rows.pool import Pool


class StepStorage:
    """Holds every field of a spec, and the recurrent state at each lane's first step in a chunk.

    A step's next_X is read from the following step's row. With two samplers that step may be served
    first, so a row is used again only once its own step and the one before have both been freed.
    """

    def __init__(self, spec: Spec, backing: Backing, capacity: int) -> None:
        self.backing = backing
        self._spec = spec
        self._dense = dense_fields(spec)
        self._raw_step_bytes = backing.raw_bytes(self._dense)
        self._steps = Pool(self._dense, backing, capacity)
        self._states = Pool(spec.state, backing, capacity)
        self._next_fields = {
            path: NextField(path, spec, backing, capacity, self.slot_count) for path in spec.pairs
        }
        # These three are by slot.
        self._state_rows = np.zeros(1, np.int32)  # A row of `_states`, or PADDING.
        self._following = np.zeros(1, np.int32)  # The slot of the next step, or PADDING.
        self._readers = np.zeros(1, np.int8)  # How many steps still need the row: 0, 1 or 2.

    @property
    def slot_count(self) -> int:
        """Every slot is below this."""
        return self._steps.rows.size

    @property
    def peak_rows(self) -> int:
        """The most rows that any of its fields has had in use at once."""
        next_rows = [field.peak_rows for field in self._next_fields.values()]
        return max(self._steps.peak, self._states.peak, *next_rows)

    def stored_bytes(self, held: int) -> int:
        """Returns about what this many steps take. A freed slot keeps its compressed fields."""
        return held * self._raw_step_bytes + self.backing.block_bytes

    def put(self, chunk: Chunk) -> Array:
        """Stores a chunk's real steps. Returns their slots as [T, B], with PADDING for a skip."""
        chunk = self.backing.storable(chunk)
        slots = self._steps.take(chunk.steps)
        self._steps.rows.put(slots, {path: chunk.rows(path) for path in self._dense})
        if chunk.skips:
            grid = np.zeros(chunk.real.shape, np.int64)
            grid[chunk.real] = slots
        else:
            grid = slots.reshape(chunk.real.shape)
        if self._next_fields:
            self._put_next_fields(chunk, slots, grid)
        if chunk.state:
            lanes = np.flatnonzero(chunk.real.any(axis=0))
            first_steps = grid[chunk.real.argmax(axis=0)[lanes], lanes]
            self.put_states(
                first_steps, {p: picked(each, lanes) for p, each in chunk.state.items()}
            )
        self.backing.flush()
        return grid

    def put_states(self, slots: Array, states: dict[KeyPath, Array]) -> None:
        """Stores the recurrent state from before each of these steps."""
        if states:
            rows = self._states.take(len(slots))
            self._states.rows.put(rows, states)
            self._state_rows = grown(self._state_rows, self.slot_count)
            self._state_rows[slots] = rows

    def get(self, slots: Array, paths: list[KeyPath]) -> dict[KeyPath, Column]:
        """Returns these fields as [*slots.shape, ...]."""
        rows = self._steps.rows
        columns = rows.get(slots, [path for path in paths if path in self._dense])
        for path in self._next_fields.keys() & paths:
            field = self._next_fields[path]
            following = rows.get(self._following[slots], [field.base])[field.base]
            columns[path] = field.get(slots, following)
        return {path: columns[path] for path in paths}

    def has_state(self, slots: Array) -> Array:
        """Says of each step whether the recurrent state from before it is known."""
        if not self._spec.state:
            return np.zeros(slots.shape, bool)
        return np.asarray(self._state_rows[slots] != PADDING)

    def get_state(self, slots: Array) -> dict[KeyPath, Column]:
        """Returns the recurrent state from before each step, or zeros where it is not known."""
        if not self._spec.state:
            return {}
        return self._states.rows.get(self._state_rows[slots], self._spec.state)

    def free(self, slots: Array) -> None:
        """Forgets these steps."""
        if self._spec.state:
            rows = self._state_rows[slots]
            self._states.give_back(rows[rows != PADDING])
            self._state_rows[slots] = PADDING
        if not self._next_fields:
            self._steps.give_back(slots)
            return
        for field in self._next_fields.values():
            field.free(slots)
        following = self._following[slots]
        for no_longer_read in (following[following != PADDING], slots):
            self._readers[no_longer_read] -= 1
            self._steps.give_back(no_longer_read[self._readers[no_longer_read] == 0])

    def _put_next_fields(self, chunk: Chunk, slots: Array, grid: Array) -> None:
        self._following = grown(self._following, self.slot_count)
        self._readers = grown(self._readers, self.slot_count)
        followed = is_followed(chunk)
        following = grid[1:][followed[:-1]]
        self._following[slots] = PADDING
        self._following[grid[followed]] = following
        self._readers[slots] = 1
        self._readers[following] = 2
        for field in self._next_fields.values():
            field.grow(self.slot_count)
            field.put(slots, chunk, *field.pair_in(chunk))
