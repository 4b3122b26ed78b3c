"""What a table asks of its memory.

A slot is the number of a row. The table works out on the host which slot holds which step.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from millpond_core.data.arrays import Array
from millpond_core.data.batch import Column
from millpond_core.data.chunk import Chunk
from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath

PADDING = 0
"""The slot that is never handed out and always reads as zeros."""


class Rows(ABC):
    """Has `size` rows, counting that of `PADDING`. They move as bytes, so every dtype is exact."""

    def __init__(self, fields: Mapping[KeyPath, Field], size: int) -> None:
        self.fields = fields
        self.size = size

    @abstractmethod
    def put(self, slots: Array, columns: Mapping[KeyPath, Column]) -> None:
        """Writes a step of each column to each slot. They must not change before the next flush."""

    @abstractmethod
    def get(self, slots: Array, paths: Iterable[KeyPath]) -> dict[KeyPath, Column]:
        """Returns a copy of each field, as [*slots.shape, ...]."""

    @abstractmethod
    def patch(self, column: Column, places: Array, slots: Array, path: KeyPath) -> None:
        """Overwrites steps of a column from `get` with the field `path` of these `slots`.

        `places` says which steps, counting through the column's leading axes as if they were flat.
        """

    @abstractmethod
    def grow(self, size: int) -> None:
        """Adds rows up to `size`, and keeps what the others hold."""


class Backing(ABC):
    """Makes all the rows of one table.

    Attributes:
        packed: The ratio that is expected of each field that it compresses.
        block_bytes: What the compressed fields of all its rows really take.
        shares_frames: Whether a ring stores each frame of a stack once. The host does not, since
            it keeps and serves each step in the compressed block that it came in.
    """

    shares_frames = False

    def __init__(self, device: torch.device, packed: dict[KeyPath, float]) -> None:
        self.device = device
        self.packed = packed
        self.block_bytes = 0

    @abstractmethod
    def rows(self, fields: Mapping[KeyPath, Field], size: int) -> Rows: ...

    def storable(self, chunk: Chunk) -> Chunk:
        """Returns the chunk in the form that its rows take."""
        return chunk.packed_as(self.packed)

    @abstractmethod
    def flush(self) -> None:
        """Completes the puts so far. A table calls it once for each chunk."""

    def step_bytes(self, fields: Mapping[KeyPath, Field]) -> int:
        """Returns the bytes that a row of these fields is expected to take."""
        return sum(round(each.nbytes * self.packed.get(p, 1)) for p, each in fields.items())

    def raw_bytes(self, fields: Mapping[KeyPath, Field]) -> int:
        """Returns the bytes of a row's fields that are not compressed."""
        return sum(each.nbytes for path, each in fields.items() if path not in self.packed)


def grown(array: Array, size: int) -> Array:
    """Returns `array` with at least `size` rows. New ones are zeros, and take no memory yet."""
    if len(array) >= size:
        return array
    larger = np.zeros((size, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger
