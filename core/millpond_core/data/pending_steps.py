"""Single steps, gathered into a chunk."""

from typing import Any, NamedTuple

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.chunk import Chunk, fields_of, leaves
from millpond_core.data.priorities import NOT_GIVEN, checked_first_priorities
from millpond_core.data.spec import Spec, refuse
from millpond_core.data.tree import KeyPath, Tree

_NO_SPEC = Spec({})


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
        self._state: dict[KeyPath, Array] = {}
        self._rows: list[dict[KeyPath, Array]] = []
        self._priorities: dict[int, Array] = {}  # They are by row, for the rows that have any.

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, step: Chunk) -> None:
        """Copies a chunk of length 1."""
        if not self._rows:
            self.version = step.version
            self.spec = step.spec
            self.lanes = step.lanes
            self._state = {path: array.copy() for path, array in step.state.items()}
        if step.priority is not None:
            self._priorities[len(self._rows)] = step.priority[0]
        row = {path: array[0].copy() for path, array in step.columns.items()}
        row |= {path: sparse.values for path, sparse in step.sparse.items()}
        row["skip",] = ~step.real[0]
        self._rows.append(row)

    def drop_last(self) -> None:
        self._rows.pop()
        self._priorities.pop(len(self._rows), None)

    def chunk(self) -> Chunk:
        """Returns all the steps as one chunk."""
        columns = {path: np.array([row[path] for row in self._rows]) for path in self._rows[0]}
        priority = None
        if self._priorities:
            priority = np.full((len(self), self.lanes), NOT_GIVEN, np.float32)
            priority[list(self._priorities)] = list(self._priorities.values())
        return Chunk(columns, {}, self._state, self.version, priority=priority)
