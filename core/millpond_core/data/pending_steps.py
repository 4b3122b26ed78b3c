"""Single steps, gathered into a chunk."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from millpond_core.data.arrays import Array, to_numpy
from millpond_core.data.chunk import Chunk
from millpond_core.data.priorities import NOT_GIVEN
from millpond_core.data.spec import Spec, refuse
from millpond_core.data.tree import KeyPath, Tree, flatten, nest


def as_chunk(step: Tree, state: Tree | None, version: int | None, priority: Any) -> Chunk:
    """Checks one step of [B, ...] arrays, and returns it as a chunk of length 1."""
    columns = _with_a_leading_axis(step)
    flag = columns.get("terminated") if isinstance(columns, Mapping) else None
    if isinstance(flag, np.ndarray) and flag.ndim != 2:
        refuse(
            'field "terminated" must be one value for `add`, which takes one environment, and '
            "[lanes] for `append`, which takes a vector of them"
        )
    return Chunk.of(columns, state, version, _with_a_leading_axis(priority))


def as_one_lane(tree: Tree | None) -> Tree | None:
    """Returns the values of a single environment as [1, ...] arrays."""
    return _with_a_leading_axis(tree)


class PendingSteps:
    """Copies of the steps that were appended. The first one's version and state are the chunk's."""

    def __init__(self) -> None:
        self.version: int | None = None
        self.spec = Spec({})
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
        columns = {path: np.stack([row[path] for row in self._rows]) for path in self._rows[0]}
        priority = None
        if self._priorities:
            priority = np.full((len(self), self.lanes), NOT_GIVEN, np.float32)
            priority[list(self._priorities)] = list(self._priorities.values())
        return Chunk(columns, {}, self._state, self.version, priority=priority)


def _with_a_leading_axis(tree: Tree | None) -> Tree | None:
    if tree is None:
        return None
    return nest({path: _wrapped(leaf) for path, leaf in flatten(tree, refuse=refuse).items()})


def _wrapped(leaf: object) -> object:
    try:
        return to_numpy(leaf)[None]
    except (TypeError, ValueError, RuntimeError):
        return leaf  # `Chunk.of` refuses it, and names the field.
