"""Single steps, gathered into a chunk."""

import numpy as np

from millpond_core.arrays import Array, to_numpy
from millpond_core.chunk import Chunk
from millpond_core.spec import Spec
from millpond_core.tree import Path


def as_row(leaf: object) -> object:
    try:
        return to_numpy(leaf)[None]
    except (TypeError, ValueError, RuntimeError):
        return leaf  # for `Chunk.of` to refuse by name


class Steps:
    """Copies of single steps, on their way to being a chunk."""

    def __init__(self) -> None:
        self.rows: list[dict[Path, Array]] = []
        self.version: int | None = None
        self.spec = Spec({})
        self._state: dict[Path, Array] = {}

    def add(self, row: Chunk) -> None:
        if not self.rows:
            self.version, self.spec = row.version, row.spec
            self._state = {path: array.copy() for path, array in row.state.items()}
        columns = {path: array[0].copy() for path, array in row.columns.items()}
        columns |= {path: sparse.values for path, sparse in row.sparse.items()}
        self.rows.append(columns | {("skip",): ~row.real[0]})

    def chunk(self) -> Chunk:
        columns = {path: np.stack([row[path] for row in self.rows]) for path in self.rows[0]}
        return Chunk(columns, {}, self._state, self.version)
