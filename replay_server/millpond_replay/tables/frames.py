"""Frames: the parts in which a table saves itself, each small enough to copy between other work."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Protocol

import pydantic

from millpond_core.data.arrays import DTYPES, Array
from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath, dotted

Count = Annotated[int, pydantic.Field(ge=0, lt=2**62, strict=True)]

FRAME_BYTES = 4 << 20
"""A frame of steps has about this many bytes."""


class Frame(NamedTuple):
    """One part of a snapshot.

    Attributes:
        kind: Tells the frames of one table apart.
        notes: Plain values, which are stored as JSON.
        arrays: Columns on the host. They may be compressed when written, and never are when read.
        table: The name of the table that it belongs to, which the server fills in.
    """

    kind: str
    notes: dict[str, Any]
    arrays: Mapping[KeyPath, Any]
    table: str = ""

    def column(self, path: KeyPath, like: Field, count: int | None = None) -> Array:
        """Returns an array, after checking that it is `count` rows, or any number, of `like`."""
        array: Array = self.arrays[path]
        rows = len(array) if count is None else count
        require(
            (array.dtype, array.shape) == (DTYPES[like.dtype], (rows, *like.shape)),
            f'"{dotted(path)}" is not {rows} rows of {like}',
        )
        return array

    def columns(
        self, group: str, fields: Mapping[KeyPath, Field], count: int
    ) -> dict[KeyPath, Array]:
        """Returns the arrays that `grouped` put under `group`, each checked as by `column`."""
        return {path: self.column((group, *path), like, count) for path, like in fields.items()}


class Loader(Protocol):
    """Fills an empty table from its frames. Any exception refuses the snapshot."""

    def load(self, frame: Frame) -> None:
        """Takes the next frame, in the order in which they were made."""

    def finish(self) -> None:
        """Checks that nothing was missing, and makes the table ready to serve."""


def grouped(group: str, arrays: Mapping[KeyPath, Any]) -> dict[KeyPath, Any]:
    """Puts `group` in front of each key path, so that a user's names cannot clash with ours."""
    return {(group, *path): array for path, array in arrays.items()}


def rows_per_frame(fields: Mapping[KeyPath, Field]) -> int:
    """Returns how many rows fill a frame, allowing each 32 bytes of the table's own numbers."""
    return max(FRAME_BYTES // (32 + sum(each.nbytes for each in fields.values())), 1)


def saved_id(writer: object, number: int) -> str:
    """Returns the name that a writer is saved under. An in-process writer's key may be anything."""
    return writer if isinstance(writer, str) else f"#{number}"


def require(holds: object, fault: str) -> None:
    """Refuses a snapshot whose checksums are right but whose contents make no sense."""
    if not holds:
        raise ValueError(fault)
