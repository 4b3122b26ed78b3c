"""Copies of marked windows, which outlive the ring. The oldest goes first."""

from collections.abc import Mapping, Sequence

import numpy as np

from millpond_core.arrays import Array
from millpond_core.columns import Column
from millpond_core.spec import Field
from millpond_core.tree import Path
from millpond_replay.rows.base import Backing


class Archive:
    def __init__(
        self, fields: Mapping[Path, Field], window: int, capacity: int, backing: Backing
    ) -> None:
        self.capacity, self.added, self._window = capacity, 0, window
        self.fields = {path: Field(f.dtype, (window, *f.shape)) for path, f in fields.items()}
        self._rows = backing.rows(fields, capacity * window + 1)
        self._masks, self._keys = np.zeros((capacity, window), bool), np.zeros(capacity, np.int64)

    @property
    def held(self) -> int:
        return min(self.added, self.capacity)

    def add(self, columns: Mapping[Path, Column], mask: Array, keys: Array) -> None:
        """Of at most `capacity` windows."""
        places = np.arange(self.added, self.added + len(keys)) % self.capacity
        self._rows.put(self._slots(places), columns)
        self._masks[places], self._keys[places] = mask, keys
        self.added += len(keys)

    def draw(
        self, count: int, paths: Sequence[Path], generator: np.random.Generator
    ) -> tuple[dict[Path, Column], Array, Array]:
        """Columns, mask and keys, uniformly."""
        return self.get(self.added - 1 - generator.integers(self.held, size=count), paths)

    def get(self, numbers: Array, paths: Sequence[Path]) -> tuple[dict[Path, Column], Array, Array]:
        """Windows are numbered in the order in which they were added."""
        places = numbers % self.capacity
        return self._rows.get(self._slots(places), paths), self._masks[places], self._keys[places]

    def _slots(self, places: Array) -> Array:
        return np.asarray(places[:, None] * self._window + np.arange(1, self._window + 1))
