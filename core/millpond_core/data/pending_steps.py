"""Single steps, gathered into a chunk."""

from typing import Any, NamedTuple

import numpy as np

from millpond_core.data.arrays import DTYPES, Array
from millpond_core.data.chunk import Chunk, fields_of, leaves
from millpond_core.data.priorities import NOT_GIVEN, checked_first_priorities
from millpond_core.data.spec import Spec, refuse
from millpond_core.data.tree import KeyPath, Tree
from millpond_core.system.settings import DEFAULT_CHUNK_LENGTH

_NO_SPEC = Spec({})
_NOT_GIVEN = np.float32(NOT_GIVEN)
_FIRST_BYTES = 4 << 20  # The columns start no larger than this, and double when they are full.


class OneLane(NamedTuple):
    """A step of a single environment. Its values, state and priority have no axis of lanes."""

    step: Tree


def as_chunk(step: Tree, state: Tree | None, version: int | None, priority: Any) -> Chunk:
    """Checks one step of [B, ...] arrays, or a `OneLane`, and returns it as a chunk of length 1."""
    new_axes: tuple[None, ...] = (None,)
    if isinstance(step, OneLane):
        step = step.step
        new_axes = (None, None)
    fields = fields_of(step, new_axes)
    if ("terminated",) in fields and fields["terminated",].ndim != 2:
        refuse(
            'field "terminated" must be one value for `add`, which takes one environment, and '
            "[lanes] for `append`, which takes a vector of them"
        )
    states = {} if state is None else leaves(state, "state", new_axes[1:])
    chunk = Chunk(fields, {}, states, version)
    if priority is not None:
        chunk.priority = checked_first_priorities(priority, chunk.real, False, new_axes)
    return chunk


class PendingSteps:
    """Copies of the steps that were appended. The first one's version and state are the chunk's."""

    def __init__(self) -> None:
        self.version: int | None = None
        self.spec = _NO_SPEC
        self.lanes = 0
        self._count = 0
        self._room = 0
        self._columns: dict[KeyPath, Array] = {}  # Each is [room, lanes, ...].
        self._state: dict[KeyPath, Array] = {}
        # These two are by row, for the rows that have any.
        self._skips: dict[int, Array] = {}
        self._priorities: dict[int, Array] = {}

    def __len__(self) -> int:
        return self._count

    def add(self, step: Chunk) -> None:
        """Copies a chunk of length 1. It must have the spec and the lanes of those before it."""
        step = step.on_host()
        if not self._count:
            self._begin_like(step)
        if self._count == self._room:
            self._grow()
        for path, column in self._columns.items():
            sparse = step.sparse.get(path)
            column[self._count] = sparse.values if sparse else step.columns[path][0]
        if step.skips:
            self._skips[self._count] = ~step.real[0]
        if step.priority is not None:
            self._priorities[self._count] = step.priority[0]
        self._count += 1

    def drop_last(self) -> None:
        self._count -= 1
        self._skips.pop(self._count, None)
        self._priorities.pop(self._count, None)

    def chunk(self) -> Chunk:
        """Returns all the steps as one chunk, which lasts until the next step is added."""
        columns = {path: column[: self._count] for path, column in self._columns.items()}
        if self._skips:
            columns["skip",] = self._spread(self._skips, np.False_)
        priority = self._spread(self._priorities, _NOT_GIVEN) if self._priorities else None
        return Chunk(columns, {}, self._state, self.version, priority=priority)

    def _begin_like(self, step: Chunk) -> None:
        self.version = step.version
        self.spec = step.spec
        self.lanes = step.lanes
        self._state = {path: array.copy() for path, array in step.state.items()}
        self._room = 0
        self._columns = {}

    def _grow(self) -> None:
        fitting = _FIRST_BYTES // (self.lanes * self.spec.step_bytes)
        room = max(2 * self._room, min(fitting, DEFAULT_CHUNK_LENGTH), 1)
        columns = {
            path: np.empty((room, self.lanes, *field.shape), DTYPES[field.dtype])
            for path, field in self.spec.fields.items()
        }
        for path, column in self._columns.items():
            columns[path][: self._count] = column[: self._count]
        self._columns = columns
        self._room = room

    def _spread(self, rows: dict[int, Array], others: np.generic) -> Array:
        """Returns a column that has these rows, and `others` everywhere else."""
        column = np.full((self._count, self.lanes), others)
        column[list(rows)] = list(rows.values())
        return column
