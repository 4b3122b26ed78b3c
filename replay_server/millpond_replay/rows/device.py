"""Rows on a GPU. All that a chunk puts there goes in one copy, and nothing here waits for it."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from millpond_core.arrays import Array, as_bytes, word_size
from millpond_core.columns import Column
from millpond_core.spec import Field
from millpond_core.transfer import upload
from millpond_core.tree import Path
from millpond_replay.rows.base import PADDING, Backing, Rows


class DeviceBacking(Backing):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device, {})
        self.puts: list[tuple[dict[Path, Tensor], Array, Mapping[Path, Column]]] = []

    def rows(self, fields: Mapping[Path, Field], size: int) -> Rows:
        return DeviceRows(fields, size, self)

    def flush(self) -> None:
        puts, self.puts, arrays = self.puts, [], []
        if not puts:
            return
        for _, slots, columns in puts:
            arrays += [slots, *(as_bytes(c) for c in columns.values() if isinstance(c, np.ndarray))]
        sent = iter(upload(arrays, self.device))
        for words, _, columns in puts:
            index = next(sent)
            for path, column in columns.items():
                steps = column if isinstance(column, Tensor) else next(sent)
                if words[path].numel():
                    words[path].index_copy_(0, index, _like(words[path], steps))


class DeviceRows(Rows):
    """A field is a tensor of integer words, since torch cannot index every dtype."""

    def __init__(self, fields: Mapping[Path, Field], size: int, backing: DeviceBacking) -> None:
        super().__init__(fields, size)
        self._backing, self._words = backing, dict[Path, Tensor]()
        for path, field in fields.items():
            word = word_size(field.nbytes)
            shape, dtype = (size, field.nbytes // word), getattr(torch, f"int{8 * word}")
            self._words[path] = torch.empty(shape, dtype=dtype, device=backing.device)
            self._words[path][PADDING] = 0

    def put(self, slots: Array, columns: Mapping[Path, Column]) -> None:
        if slots.size:
            self._backing.puts.append((self._words, slots.ravel().astype(np.int64), columns))

    def get(self, slots: Array, paths: Iterable[Path]) -> dict[Path, Column]:
        if not (paths := list(paths)):
            return {}
        (index,), columns = self._indices(slots), dict[Path, Column]()
        for path in paths:
            field, words = self.fields[path], self._words[path].index_select(0, index)
            dtype = getattr(torch, field.dtype)
            typed = words.view(dtype) if words.numel() else words.to(dtype)
            columns[path] = typed.reshape((*slots.shape, *field.shape))
        return columns

    def patch(self, column: Column, places: Array, slots: Array, path: Path) -> None:
        assert isinstance(column, Tensor)
        if len(places) and column.numel():
            (to, index), words = self._indices(places, slots), self._words[path]
            _like(words, column).index_copy_(0, to, words.index_select(0, index))

    def grow(self, size: int) -> None:
        for path, words in self._words.items():
            self._words[path] = words.new_empty((size, words.shape[1]))
            self._words[path][: self.size] = words
        self.size = size

    def _indices(self, *arrays: Array) -> list[Tensor]:
        self._backing.flush()
        return upload([each.ravel().astype(np.int64) for each in arrays], self._backing.device)


def _like(words: Tensor, steps: Tensor) -> Tensor:
    return steps.view(-1).view(words.dtype).view(-1, words.shape[1])
