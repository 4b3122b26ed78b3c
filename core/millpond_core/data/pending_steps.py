"""Single steps, gathered into a chunk."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from millpond_core.data.arrays import DTYPES, Array
from millpond_core.data.chunk import Chunk, fields_of, leaves
from millpond_core.data.priorities import NOT_GIVEN, checked_first_priorities
from millpond_core.data.spec import MAY_BE_VECTORS, RESERVED, Spec, refuse
from millpond_core.data.tree import KeyPath, Tree, flatten
from millpond_core.system.settings import DEFAULT_CHUNK_LENGTH

_Signature: TypeAlias = list[tuple[Any, ...]]
"""Has each field's key path, with its type or, for an array, its dtype and shape."""

_NO_SPEC = Spec({})
_NOT_GIVEN = np.float32(NOT_GIVEN)
_FIRST_BYTES = 4 << 20  # The columns start no larger than this, and double when they are full.
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

# A step with any other reserved field is always checked in full.
_VALUE_CHECKS: dict[KeyPath, Callable[[float], bool]] = {
    **{(name,): lambda flag: flag in (0, 1) for name in ("terminated", "truncated")},
    **{(name,): lambda number: abs(number) <= _LARGEST_FLOAT32 for name in MAY_BE_VECTORS},
}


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
    """Copies of the steps that were appended. The first one's version and state are the chunk's.

    Checking a step of one environment in full takes far longer than copying it. So once one
    has passed, `add_alike` takes the steps that are alike: those with the same fields, types and
    shapes. It checks only what their values could get wrong.
    """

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
        self._signature: _Signature | None = None  # It is that of the steps that `add_alike` takes.

    def __len__(self) -> int:
        return self._count

    def add(self, step: Chunk) -> None:
        """Copies a chunk of length 1. It must have the spec and the lanes of those before it."""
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

    def expect_alike(self, step: Tree, checked: Chunk) -> None:
        """Lets `add_alike` take steps like this one. `checked` is what `as_chunk` made of it."""
        if not isinstance(step, OneLane) or checked.state or checked.priority is not None:
            return
        if not self._count:
            self._begin_like(checked)
        values = flatten(step.step)
        is_simple = all(_is_simple(path, value) for path, value in values.items())
        self._signature = _signature_of(values) if is_simple else None

    def add_alike(self, step: Tree, version: int | None) -> bool:
        """Copies a step of one environment, if it would surely pass as the expected one did.

        Otherwise it returns False and keeps nothing. Ctrl-C leaves the step either kept or not.
        """
        is_plain_version = version is None or type(version) is int
        if self._signature is None or not is_plain_version or version != self.version:
            return False
        values = flatten(step, refuse=refuse)
        if _signature_of(values) != self._signature:
            return False
        if self._count == self._room:
            self._grow()
        try:
            for path, value in values.items():
                if path in _VALUE_CHECKS and not _VALUE_CHECKS[path](float(value)):
                    return False
                self._columns[path][self._count] = value
        except OverflowError:
            return False
        self._count += 1
        return True

    def drop_last(self) -> None:
        self._count -= 1
        self._skips.pop(self._count, None)
        self._priorities.pop(self._count, None)

    def clear(self) -> None:
        """Forgets the steps, and goes on taking those that are alike."""
        self._count = 0
        self._skips.clear()
        self._priorities.clear()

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
        self._signature = None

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


def _signature_of(values: dict[KeyPath, Any]) -> _Signature:
    return [
        (path, value.dtype, value.shape) if type(value) is np.ndarray else (path, type(value))
        for path, value in values.items()
    ]


def _is_simple(path: KeyPath, value: Any) -> bool:
    """Says whether its signature, with `_VALUE_CHECKS`, decides if a value like this passes."""
    is_an_int64 = type(value) is int and abs(value) < 2**63
    is_a_number = is_an_int64 or type(value) in (bool, float) or isinstance(value, np.generic)
    if path[0] in RESERVED:
        return is_a_number and path in _VALUE_CHECKS
    return is_a_number or type(value) is np.ndarray
