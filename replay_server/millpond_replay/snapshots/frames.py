"""What a snapshot is made of, for the tables that fill it."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Protocol, Self

from pydantic import BaseModel, Field

from millpond_core import spec
from millpond_core.arrays import DTYPES, Array
from millpond_core.tree import Path, dotted

Count = Annotated[int, Field(ge=0, lt=2**62, strict=True)]
SLAB_BYTES = 4 << 20
"""Steps are copied about this many bytes at a time."""


class Frame(NamedTuple):
    kind: str
    notes: dict[str, Any]  # as JSON can hold
    arrays: Mapping[Path, Any]  # they may be compressed when written, and are not when read
    table: str = ""

    def column(self, path: Path, like: spec.Field, count: int | None = None) -> Array:
        """An array of rows, refused unless it is what is expected."""
        array: Array = self.arrays[path]
        rows = len(array) if count is None else count
        require(
            (array.dtype, array.shape) == (DTYPES[like.dtype], (rows, *like.shape)),
            f'"{dotted(path)}" is not {rows} rows of {like}',
        )
        return array

    def columns(
        self, group: str, fields: Mapping[Path, spec.Field], count: int
    ) -> dict[Path, Array]:
        return {path: self.column((group, *path), like, count) for path, like in fields.items()}


class Loader(Protocol):
    """Fills an empty table from its frames, in the order in which they were made."""

    def load(self, frame: Frame) -> None: ...
    def finish(self) -> None: ...


class SavedSpec(BaseModel):
    fields: list[tuple[Path, str, tuple[Count, ...]]]
    state: list[tuple[Path, str, tuple[Count, ...]]]

    @classmethod
    def of(cls, known: spec.Spec) -> Self:
        fields, state = (
            [(path, each.dtype, each.shape) for path, each in group.items()]
            for group in (known.fields, known.state)
        )
        return cls(fields=fields, state=state)

    def build(self) -> spec.Spec:
        groups = self.fields, self.state
        return spec.Spec(
            *({p: spec.Field(kind, shape) for p, kind, shape in group} for group in groups)
        )


def grouped(group: str, arrays: Mapping[Path, Any]) -> dict[Path, Any]:
    return {(group, *path): array for path, array in arrays.items()}


def slab(fields: Mapping[Path, spec.Field]) -> int:
    return max(SLAB_BYTES // (32 + sum(each.nbytes for each in fields.values())), 1)


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
