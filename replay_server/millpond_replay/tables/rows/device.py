"""Rows on a GPU. All that a chunk puts there goes in one copy, and nothing here waits for it."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from millpond_core.data.arrays import Array, as_bytes, word_size
from millpond_core.data.batch import Column
from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath
from millpond_core.tensors.gpu_steps import as_words
from millpond_core.tensors.transfer import needing_gpu_memory, upload
from millpond_replay.tables.rows.base import PADDING, Backing, Rows

# A function with `@contextmanager` also gives a decorator, which enters it afresh for each call.
_explaining_a_full_gpu = needing_gpu_memory(
    "a table", 'lower its capacity, or set its device to "cpu"'
)


class DeviceBacking(Backing):
    shares_frames = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, {})
        # The puts that wait for `flush`: the tensors to write to, the slots, and the columns.
        self.puts: list[tuple[dict[KeyPath, Tensor], Array, Mapping[KeyPath, Column]]] = []

    def rows(self, fields: Mapping[KeyPath, Field], size: int) -> Rows:
        return DeviceRows(fields, size, self)

    @_explaining_a_full_gpu
    def flush(self) -> None:
        if not self.puts:
            return
        puts = self.puts
        self.puts = []
        arrays = []
        for _, slots, columns in puts:
            arrays += [slots, *(as_bytes(c) for c in columns.values() if isinstance(c, np.ndarray))]
        sent = iter(upload(arrays, self.device))
        for words, _, columns in puts:
            index = next(sent)
            for path, column in columns.items():
                steps = column.to(self.device) if isinstance(column, Tensor) else next(sent)
                if words[path].numel():
                    words[path].index_copy_(0, index, _as_rows_of(words[path], steps))


class DeviceRows(Rows):
    """A field is a tensor of integer words, since torch cannot index every dtype."""

    @_explaining_a_full_gpu
    def __init__(self, fields: Mapping[KeyPath, Field], size: int, backing: DeviceBacking) -> None:
        super().__init__(fields, size)
        self._backing = backing
        self._words: dict[KeyPath, Tensor] = {}
        for path, field in fields.items():
            word = word_size(field.nbytes)
            shape = (size, field.nbytes // word)
            dtype = getattr(torch, f"int{8 * word}")
            self._words[path] = torch.empty(shape, dtype=dtype, device=backing.device)
            self._words[path][PADDING] = 0

    def put(self, slots: Array, columns: Mapping[KeyPath, Column]) -> None:
        if slots.size:
            self._backing.puts.append((self._words, slots.ravel().astype(np.int64), columns))

    @_explaining_a_full_gpu
    def get(self, slots: Array, paths: Iterable[KeyPath]) -> dict[KeyPath, Column]:
        if not (paths := list(paths)):
            return {}
        (index,) = self._indices(slots)
        columns: dict[KeyPath, Column] = {}
        for path in paths:
            field = self.fields[path]
            words = self._words[path].index_select(0, index)
            dtype = getattr(torch, field.dtype)
            typed = words.view(dtype) if words.numel() else words.to(dtype)
            columns[path] = typed.reshape((*slots.shape, *field.shape))
        return columns

    def patch(self, column: Column, places: Array, slots: Array, path: KeyPath) -> None:
        assert isinstance(column, Tensor)
        if len(places) and column.numel():
            targets, sources = self._indices(places, slots)
            words = self._words[path]
            _as_rows_of(words, column).index_copy_(0, targets, words.index_select(0, sources))

    @_explaining_a_full_gpu
    def grow(self, size: int) -> None:
        for path, words in self._words.items():
            self._words[path] = words.new_empty((size, words.shape[1]))
            self._words[path][: self.size] = words[: self.size]
        self.size = size

    def _indices(self, *arrays: Array) -> list[Tensor]:
        """Uploads the slots for a read, which must come after the puts so far."""
        self._backing.flush()
        return upload([each.ravel().astype(np.int64) for each in arrays], self._backing.device)


def _as_rows_of(words: Tensor, steps: Tensor) -> Tensor:
    """Returns steps as rows of the same integers as `words`. A column from `get` is viewed."""
    return as_words(steps, words.shape[1] * words.element_size())
