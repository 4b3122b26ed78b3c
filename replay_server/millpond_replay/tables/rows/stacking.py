"""Finds the fields that are stacks of frames, and takes them apart.

In such a field, a step's frames but the first are the following step's frames but the last.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.chunk import Chunk
from millpond_core.data.placed import Placed, picked, rows_differ
from millpond_core.data.spec import Field, Spec
from millpond_core.data.tree import KeyPath
from millpond_replay.tables.rows.next_field import dense_fields, is_followed

_LONGEST_AXIS = 32  # A longer axis is taken for one of an image or a vector.
_SMALLEST_FRAME_BYTES = 512  # A smaller frame saves too little to pay for following links.
_MOST_UNSHARED = 0.5
_PROBED_STEPS = 64


class Stacking(NamedTuple):
    """How a field is a stack.

    Attributes:
        axis: The axis of one step along which the frames lie, oldest first.
        frames: How many there are. Each may be several entries of the axis, such as its colours.
        unshared: The share of steps whose later frames were not those of the following step.
    """

    axis: int
    frames: int
    unshared: float = 0.0

    def frame_of(self, field: Field) -> Field:
        """Returns the dtype and shape of one frame that `split` gives."""
        before, after = math.prod(field.shape[: self.axis]), math.prod(field.shape[self.axis :])
        return Field(field.dtype, (before, after // self.frames))

    def split(self, steps: Placed, field: Field) -> Placed:
        """Views [..., *field.shape] as [..., frames, *frame.shape]."""
        before, after = self.frame_of(field).shape
        leading = steps.shape[: steps.ndim - len(field.shape)]
        return steps.reshape(*leading, before, self.frames, after).swapaxes(-3, -2)

    def saved_bytes(self, field: Field) -> int:
        """Returns how much less a step is expected to take than it does whole."""
        return int((field.nbytes - field.nbytes // self.frames) * (1 - self.unshared))


def stackings_of(field: Field) -> list[Stacking]:
    """Lists the ways in which a field of this shape could be a stack."""
    return [
        Stacking(axis, frames)
        for axis, size in enumerate(field.shape)
        if size <= _LONGEST_AXIS
        for frames in range(2, size + 1)
        if size % frames == 0 and field.nbytes // frames >= _SMALLEST_FRAME_BYTES
    ]


def possible_stacks(spec: Spec) -> dict[KeyPath, Stacking]:
    """Returns the stacks that would save the most, of those that the shapes allow."""
    return {
        path: max(stackings, key=lambda each: each.frames)
        for path, field in dense_fields(spec).items()
        if (stackings := stackings_of(field))
    }


def are_possible(spec: Spec, stacks: Mapping[KeyPath, Stacking]) -> bool:
    """Says whether `find_stacks` could have given these for a chunk of this spec."""
    fields = dense_fields(spec)
    return all(
        path in fields
        and Stacking(each.axis, each.frames) in stackings_of(fields[path])
        and 0 <= each.unshared <= _MOST_UNSHARED
        for path, each in stacks.items()
    )


def find_stacks(chunk: Chunk) -> dict[KeyPath, Stacking]:
    """Returns the fields that are stacks in some of the chunk's steps."""
    found = {}
    for path in possible_stacks(chunk.spec):
        chunk = chunk.packed_as(())
        field = chunk.spec.fields[path]
        if (pairs := _steps_and_successors(chunk, path)) is None:
            continue
        measured = []
        for stacking in stackings_of(field):
            earlier, later = (stacking.split(each, field) for each in pairs)
            unshared = float(rows_differ(earlier[:, 1:], later[:, :-1]).mean())
            if unshared <= _MOST_UNSHARED:
                measured.append(stacking._replace(unshared=unshared))
        if measured:
            found[path] = max(measured, key=lambda each: each.saved_bytes(field))
    return found


def saved_bytes(spec: Spec, stacks: Mapping[KeyPath, Stacking]) -> int:
    """Returns how much less a step is expected to take with these stacks."""
    return sum(each.saved_bytes(spec.fields[path]) for path, each in stacks.items())


def _steps_and_successors(chunk: Chunk, path: KeyPath) -> tuple[Placed, Placed] | None:
    """Returns a field at a few steps and just after them, or None if the chunk shows no such."""
    column = chunk.columns[path]
    next_path = next((each for each, base in chunk.spec.pairs.items() if base == path), None)
    if len(steps := _some(np.flatnonzero(is_followed(chunk)))):
        later = picked(column, *np.divmod(steps + chunk.lanes, chunk.lanes))
    elif next_path:
        listed, values = chunk.sparse[next_path]
        places = _some(np.flatnonzero(chunk.real.ravel()[listed]))
        steps, later = listed[places], picked(values, places)
    else:
        return None
    # A blank image looks like a stack along every axis, so it shows nothing.
    entries = later.reshape(len(steps), math.prod(later.shape[1:]))
    telling = np.flatnonzero(rows_differ(entries[:, 1:], entries[:, :-1]))
    if not len(telling):
        return None
    return picked(column, *np.divmod(steps[telling], chunk.lanes)), picked(later, telling)


def _some(steps: Array) -> Array:
    return steps[np.linspace(0, len(steps) - 1, min(len(steps), _PROBED_STEPS)).astype(np.int64)]
