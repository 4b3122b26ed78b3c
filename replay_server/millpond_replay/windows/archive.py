"""Copies of marked windows, which outlive the ring. The oldest goes first."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from millpond_core.spec import Field
from millpond_core.tree import Path
from millpond_replay.rows import Rows

_MASK: Path = ("mask",)
_KEY: Path = ("key",)


class Archive:
    def __init__(
        self, fields: Mapping[Path, Field], window: int, capacity: int, device: torch.device
    ) -> None:
        self.capacity, self.added, self._device = capacity, 0, device
        self.fields = {
            path: Field(each.dtype, (window, *each.shape)) for path, each in fields.items()
        }
        self._columns = Rows(self.fields, device, capacity + 1)
        notes = {_MASK: Field("bool", (window,)), _KEY: Field("int64")}
        self._notes = Rows(notes, device, capacity + 1)

    @staticmethod
    def bytes_a_window(fields: Mapping[Path, Field], window: int) -> int:
        return 8 + window * (1 + sum(field.nbytes for field in fields.values()))

    @property
    def held(self) -> int:
        return min(self.added, self.capacity)

    def add(self, columns: Mapping[Path, Tensor], mask: Tensor, keys: Tensor) -> None:
        """Of at most `capacity` windows."""
        numbers = torch.arange(self.added, self.added + len(keys), device=self._device)
        slots = numbers % self.capacity + 1
        self._columns.put_tensors(slots, columns)
        self._notes.put_tensors(slots, {_MASK: mask, _KEY: keys})
        self.added += len(keys)

    def draw(
        self, count: int, paths: Sequence[Path], generator: torch.Generator
    ) -> tuple[dict[Path, Tensor], Tensor, Tensor]:
        """Columns, mask and keys, uniformly."""
        ages = torch.randint(self.held, (count,), generator=generator, device=self._device)
        return self.get(self.added - 1 - ages, paths)

    def get(
        self, numbers: Tensor, paths: Sequence[Path]
    ) -> tuple[dict[Path, Tensor], Tensor, Tensor]:
        """Windows are numbered in the order in which they were added."""
        slots = numbers % self.capacity + 1
        notes = self._notes.get(slots, [_MASK, _KEY])
        return self._columns.get(slots, paths), notes[_MASK], notes[_KEY]
