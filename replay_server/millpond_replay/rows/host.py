"""Rows in the host's memory, which is taken only as they are written.

A step's fields lie side by side, so that a window costs one or two cache misses a step.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from millpond_core.arrays import DTYPES, Array, as_bytes
from millpond_core.columns import Column
from millpond_core.compression import Packed, is_packed, pack
from millpond_core.spec import Field
from millpond_core.tree import Path
from millpond_replay.kernel import kernel
from millpond_replay.rows.base import PADDING, Backing, Rows, grown

_NARROW = 256  # bytes in a row


class HostBacking(Backing):
    def rows(self, fields: Mapping[Path, Field], size: int) -> Rows:
        return HostRows(fields, size, self.packed)

    def flush(self) -> None:
        """Each put is done when it returns."""


class HostRows(Rows):
    def __init__(self, fields: Mapping[Path, Field], size: int, packed: Collection[Path]) -> None:
        super().__init__(fields, size)
        # Fields of whole 32-bit words go first, and move as such.
        self._places, width = dict[Path, tuple[Any, int, int]](), 0  # word, start and count
        for word in (np.dtype(np.uint32), np.dtype(np.uint8)):
            for path, field in fields.items():
                whole = DTYPES[field.dtype].itemsize % word.itemsize == 0
                if whole and path not in packed and path not in self._places:
                    self._places[path] = word, width // word.itemsize, field.nbytes // word.itemsize
                    width += field.nbytes
        self._bytes = np.zeros((size, width + -width % 4), np.uint8)
        self._blocks = {path: np.empty(size, object) for path in fields if path in packed}
        for path, blocks in self._blocks.items():
            zeros = np.zeros((1, *fields[path].shape), DTYPES[fields[path].dtype])
            blocks[PADDING] = pack(zeros, fields[path])[0]

    def put(self, slots: Array, columns: Mapping[Path, Column]) -> None:
        slots = _flat(slots)
        for path, column in columns.items():
            steps, field = (
                column.blocks if isinstance(column, Packed) else column,
                self.fields[path],
            )
            assert isinstance(steps, np.ndarray)
            if path in self._blocks:
                self._blocks[path][slots] = (
                    steps if is_packed(steps) else pack(steps, field)
                ).ravel()
            else:
                word, start, count = self._places[path]
                source = steps.ravel().view(word)
                assert len(source) == len(slots) * count
                source.setflags(write=False)  # as some are: one kernel then does for all
                _scatter(self._bytes.view(word), start, count, slots, source)

    def get(self, slots: Array, paths: Iterable[Path]) -> dict[Path, Column]:
        flat, columns = _flat(slots), dict[Path, Column]()
        rows, places = self._bytes, flat
        if rows.shape[1] <= _NARROW:  # one pass waits for many rows of memory at once
            rows, places = rows.take(flat, axis=0), np.arange(len(flat))
        for path in paths:
            field = self.fields[path]
            if path in self._blocks:
                columns[path] = Packed(self._blocks[path][flat].reshape(slots.shape), field)
            else:
                columns[path] = steps = np.empty(slots.shape + field.shape, DTYPES[field.dtype])
                word, start, count = self._places[path]
                _gather(rows.view(word), start, count, places, steps.ravel().view(word))
        return columns

    def patch(self, column: Column, places: Array, slots: Array, path: Path) -> None:
        if isinstance(column, Packed):
            column.blocks.ravel()[places] = self._blocks[path][slots]
        elif (width := self.fields[path].nbytes) and isinstance(column, np.ndarray):
            word, start, _ = self._places[path]
            start *= word.itemsize
            as_bytes(column).reshape(-1, width)[places] = self._bytes[slots, start : start + width]

    def grow(self, size: int) -> None:
        self.size, self._bytes = size, grown(self._bytes, size)
        self._blocks = {path: grown(blocks, size) for path, blocks in self._blocks.items()}


def compile_now() -> None:
    rows, none = HostRows({(each,): Field(each) for each in ("bool", "int32")}, 1, ()), np.zeros(0)
    rows.put(none, rows.get(none, rows.fields))


def _flat(slots: Array) -> Array:
    return slots.ravel().astype(np.int64, copy=False)


# Unsigned places spare the check for negative ones, which would keep the loops from vectorising.


@kernel
def _scatter(rows: Array, start: int, width: int, slots: Array, source: Array) -> None:
    flat, count = rows.ravel(), np.uint64(width)
    for step in range(len(slots)):
        to, at = np.uint64(slots[step] * rows.shape[1] + start), np.uint64(step * width)
        if width == 1:
            flat[to] = source[at]
            continue
        for word in range(count):
            flat[to + np.uint64(word)] = source[at + np.uint64(word)]


@kernel
def _gather(rows: Array, start: int, width: int, slots: Array, target: Array) -> None:
    flat, count = rows.ravel(), np.uint64(width)
    for step in range(len(slots)):
        at, to = np.uint64(slots[step] * rows.shape[1] + start), np.uint64(step * width)
        if width == 1:
            target[to] = flat[at]
            continue
        for word in range(count):
            target[to + np.uint64(word)] = flat[at + np.uint64(word)]
