"""The writers' recurrent state, kept for the steps that begin a chunk."""

from collections.abc import Mapping

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.batch import Column
from millpond_core.data.chunk import Chunk
from millpond_core.data.placed import picked
from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath
from millpond_replay.tables.rows.base import PADDING, Backing
from millpond_replay.tables.rows.pool import Pool

# A backing compresses by key path. This prefix keeps it from taking a state "obs" for the field.
_APART_FROM_FIELDS = ("", "state")


class States:
    """Holds a state for some of `slot_count` slots. Every other slot has a state of zeros.

    Attributes:
        fields: The dtype and shape of each part of one state.
    """

    def __init__(self, fields: Mapping[KeyPath, Field], backing: Backing, slot_count: int) -> None:
        self.fields = fields
        self._stored = {(*_APART_FROM_FIELDS, *path): each for path, each in fields.items()}
        self._pool = Pool(self._stored, backing, slot_count)
        self._rows = np.zeros(slot_count, np.int32)  # By slot: a row of the pool, or PADDING.

    @property
    def stored_bytes(self) -> int:
        return self._pool.peak * sum(each.nbytes for each in self.fields.values())

    def has(self, slots: Array) -> Array:
        return np.asarray(self._rows[slots] != PADDING)

    def get(self, slots: Array) -> dict[KeyPath, Column]:
        columns = self._pool.rows.get(self._rows[slots], self._stored)
        return dict(zip(self.fields, (columns[path] for path in self._stored), strict=True))

    def put(self, slots: Array, state: Mapping[KeyPath, Column]) -> None:
        """Gives each slot a state, in place of any that it had."""
        self.free(slots)
        rows = self._pool.take(len(slots))
        self._pool.rows.put(rows, {(*_APART_FROM_FIELDS, *path): state[path] for path in state})
        self._rows[slots] = rows

    def put_chunk(self, slots: Array, chunk: Chunk, is_first: Array) -> None:
        """Keeps a chunk's state with each lane's first real step.

        `slots` and `is_first` are those of the chunk's real steps.
        """
        self.free(slots)
        lanes = np.flatnonzero(chunk.real.any(axis=0))
        times = chunk.real.argmax(axis=0)[lanes]
        places = chunk.places(times * chunk.lanes + lanes)
        # An episode that starts after skipped rows starts afresh, whatever came before those.
        kept = (times == 0) | ~is_first[places]
        state = {path: picked(each, lanes[kept]) for path, each in chunk.state.items()}
        self.put(slots[places[kept]], state)

    def free(self, slots: Array) -> None:
        rows = self._rows[slots]
        self._pool.give_back(rows[rows != PADDING])
        self._rows[slots] = PADDING
