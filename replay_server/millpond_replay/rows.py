"""Rows of fields on a device. They move as integer words, so every dtype is exact."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from millpond_core.arrays import Array, as_words, word_size
from millpond_core.spec import Field
from millpond_core.tree import Path

PADDING = 0
"""The slot that is never handed out and always reads as zeros."""


def grown(array: Array, size: int) -> Array:
    """`array`, with zeros added if it has fewer than `size` rows."""
    if len(array) >= size:
        return array
    return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])


def rows_of(column: Array, steps: Array) -> Array:
    """Some steps of a [T, B, ...] column, by their rising numbers t * B + b."""
    flat = column.reshape(column.shape[0] * column.shape[1], *column.shape[2:])
    return flat if len(steps) == len(flat) else flat[steps]


class Rows:
    """`size` slots, padding included. On the host, memory is taken as they are written."""

    def __init__(self, fields: Mapping[Path, Field], device: torch.device, size: int) -> None:
        self.size, self.fields, self._device = size, fields, device
        self._words: dict[Path, Tensor] = {}
        for path, field in fields.items():
            word = word_size(field.nbytes)
            dtype = getattr(torch, f"int{8 * word}")
            self._words[path] = torch.empty(
                (size, field.nbytes // word), dtype=dtype, device=device
            )
            self._words[path][PADDING] = 0

    def put(self, slots: Array, rows: Mapping[Path, Array]) -> None:
        if len(slots):
            index = self._index(slots)
            for path, array in rows.items():
                words = torch.from_numpy(np.require(as_words(array), requirements=["A", "W"]))
                self._words[path].index_copy_(0, index, words.to(self._device))

    def put_tensors(self, slots: Tensor, rows: Mapping[Path, Tensor]) -> None:
        for path, tensor in rows.items():
            if (words := self._words[path]).numel():
                flat = tensor.contiguous().view(-1).view(words.dtype)
                words.index_copy_(0, slots, flat.view(len(slots), -1))

    def get(self, slots: Array | Tensor, paths: Iterable[Path]) -> dict[Path, Tensor]:
        """Each field as [*slots.shape, ...]."""
        index = self._index(slots)
        gathered = {}
        for path in paths:
            field = self.fields[path]
            words = self._words[path].index_select(0, index)
            dtype = getattr(torch, field.dtype)
            typed = words.view(dtype) if words.numel() else words.to(dtype)
            gathered[path] = typed.reshape((*slots.shape, *field.shape))
        return gathered

    def _index(self, slots: Array | Tensor) -> Tensor:
        return torch.as_tensor(slots.ravel(), device=self._device)


class Pool(Rows):
    """Rows that are taken and given back. It doubles up to `expected`, then grows sparingly."""

    def __init__(self, fields: Mapping[Path, Field], device: torch.device, expected: int) -> None:
        super().__init__(fields, device, 1)
        self._expected = expected
        self._free = np.zeros(1, np.int64)  # a stack, so that slots in cache are used again
        self._free_count = 0

    def take(self, count: int) -> Array:
        if count > self._free_count:
            self._grow(count - self._free_count)
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def give_back(self, slots: Array) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots[::-1]
        self._free_count += len(slots)

    def _grow(self, more: int) -> None:
        ample = min(2 * self.size, self._expected + 1)
        size = max(self.size + more, ample, self.size + self.size // 8)
        for path, words in self._words.items():
            self._words[path] = larger = words.new_empty((size, words.shape[1]))
            larger[: self.size] = words[: self.size]
        fresh = np.arange(self.size, size)
        self._free, self.size = grown(self._free, size), size
        self.give_back(fresh)
