"""Rows in the host's memory, which is taken only as they are written.

A step's fields lie side by side, so that a window costs one or two cache misses a step.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from millpond_core.arrays import DTYPES, Array, as_bytes
from millpond_core.columns import Column
from millpond_core.compression import Packed, is_packed, pack
from millpond_core.spec import Field
from millpond_core.tree import Path
from millpond_replay.kernel import kernel
from millpond_replay.rows.base import PADDING, Backing, Rows, grown


class HostBacking(Backing):
    def rows(self, fields: Mapping[Path, Field], size: int) -> Rows:
        return HostRows(fields, size, self.packed)

    def flush(self) -> None:
        """Each put is done when it returns."""


class HostRows(Rows):
    def __init__(self, fields: Mapping[Path, Field], size: int, packed: Collection[Path]) -> None:
        super().__init__(fields, size)
        widths = {path: field.nbytes for path, field in fields.items() if path not in packed}
        self._starts = dict(
            zip(widths, itertools.accumulate(widths.values(), initial=0), strict=False)
        )
        self._bytes = np.zeros((size, sum(widths.values())), np.uint8)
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
                source = as_bytes(steps)
                assert len(source) == len(slots) * field.nbytes
                source.setflags(write=False)  # as some are: one kernel then does for all
                _scatter(self._bytes, self._starts[path], field.nbytes, slots, source)

    def get(self, slots: Array, paths: Iterable[Path]) -> dict[Path, Column]:
        flat, columns = _flat(slots), dict[Path, Column]()
        for path in paths:
            field = self.fields[path]
            if path in self._blocks:
                columns[path] = Packed(self._blocks[path][flat].reshape(slots.shape), field)
            else:
                columns[path] = steps = np.empty(slots.shape + field.shape, DTYPES[field.dtype])
                _gather(self._bytes, self._starts[path], field.nbytes, flat, as_bytes(steps))
        return columns

    def patch(self, column: Column, places: Array, slots: Array, path: Path) -> None:
        if isinstance(column, Packed):
            column.blocks.ravel()[places] = self._blocks[path][slots]
        elif (width := self.fields[path].nbytes) and isinstance(column, np.ndarray):
            start = self._starts[path]
            as_bytes(column).reshape(-1, width)[places] = self._bytes[slots, start : start + width]

    def grow(self, size: int) -> None:
        self.size, self._bytes = size, grown(self._bytes, size)
        self._blocks = {path: grown(blocks, size) for path, blocks in self._blocks.items()}


def compile_now() -> None:
    rows, path = HostRows({("x",): Field("bool")}, 1, ()), ("x",)
    rows.put(np.zeros(0, np.int64), rows.get(np.zeros(0, np.int64), [path]))


def _flat(slots: Array) -> Array:
    return slots.ravel().astype(np.int64, copy=False)


# Unsigned places spare the check for negative ones, which would keep the loops from vectorising.


@kernel
def _scatter(rows: Array, start: int, width: int, slots: Array, source: Array) -> None:
    flat, count = rows.ravel(), np.uint64(width)
    for step in range(len(slots)):
        to, at = np.uint64(slots[step] * rows.shape[1] + start), np.uint64(step * width)
        for byte in range(count):
            flat[to + np.uint64(byte)] = source[at + np.uint64(byte)]


@kernel
def _gather(rows: Array, start: int, width: int, slots: Array, target: Array) -> None:
    flat, count = rows.ravel(), np.uint64(width)
    for step in range(len(slots)):
        at, to = np.uint64(slots[step] * rows.shape[1] + start), np.uint64(step * width)
        for byte in range(count):
            target[to + np.uint64(byte)] = flat[at + np.uint64(byte)]
