"""What a table asks of its memory. Which slot holds what is worked out on the host."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from millpond_core.arrays import Array
from millpond_core.columns import Column
from millpond_core.spec import Field
from millpond_core.tree import Path

PADDING = 0
"""The slot that is never handed out and always reads as zeros."""


class Rows(ABC):
    """`size` slots, padding included. Rows move as bytes, so every dtype is exact."""

    def __init__(self, fields: Mapping[Path, Field], size: int) -> None:
        self.fields, self.size = fields, size

    @abstractmethod
    def put(self, slots: Array, columns: Mapping[Path, Column]) -> None:
        """Each has a step for each slot, and must stay as it is until the backing is flushed."""

    @abstractmethod
    def get(self, slots: Array, paths: Iterable[Path]) -> dict[Path, Column]:
        """Each field as [*slots.shape, ...]."""

    @abstractmethod
    def patch(self, column: Column, places: Array, slots: Array, path: Path) -> None:
        """Overwrites steps of a column from `get`, by their places in it when flat."""

    @abstractmethod
    def grow(self, size: int) -> None: ...


class Backing(ABC):
    """Makes all the rows of one table. `packed` are its compressed fields, with their shares."""

    def __init__(self, device: torch.device, packed: dict[Path, float]) -> None:
        self.device, self.packed = device, packed

    @abstractmethod
    def rows(self, fields: Mapping[Path, Field], size: int) -> Rows: ...

    @abstractmethod
    def flush(self) -> None:
        """To be called after the puts for a chunk."""

    def step_bytes(self, fields: Mapping[Path, Field]) -> int:
        return sum(round(each.nbytes * self.packed.get(p, 1)) for p, each in fields.items())


def grown(array: Array, size: int) -> Array:
    """`array`, with zeros added if it has fewer than `size` rows. Those take no memory yet."""
    if len(array) >= size:
        return array
    larger = np.zeros((size, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


def rows_of(column: Array, steps: Array) -> Array:
    """Some steps of a [T, B, ...] column, by their rising numbers t * B + b."""
    flat = column.reshape(column.shape[0] * column.shape[1], *column.shape[2:])
    return flat if len(steps) == len(flat) else flat[steps]
