"""Rows in the host's memory, which is taken only as they are written.

A step's fields lie side by side, so that a window costs one or two cache misses a step.
"""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from millpond_core.arrays import DTYPES, Array, as_bytes
from millpond_core.columns import Column
from millpond_core.compression import Packed, is_packed, pack
from millpond_core.spec import Field
from millpond_core.tree import Path
from millpond_replay.rows.base import PADDING, Backing, Rows, grown
from millpond_replay.rows.copying import copy


class HostBacking(Backing):
    def rows(self, fields: Mapping[Path, Field], size: int) -> Rows:
        return HostRows(fields, size, self.packed)

    def flush(self) -> None:
        """Each put is done when it returns."""


class HostRows(Rows):
    def __init__(self, fields: Mapping[Path, Field], size: int, packed: Collection[Path]) -> None:
        super().__init__(fields, size)
        self._starts, width = dict[Path, int](), 0
        for path in (path for path in fields if path not in packed):
            self._starts[path], width = width, width + fields[path].nbytes
        self._bytes = np.zeros((size, width), np.uint8)
        self._blocks = {path: np.empty(size, object) for path in fields if path in packed}
        for path, blocks in self._blocks.items():
            zeros = np.zeros((1, *fields[path].shape), DTYPES[fields[path].dtype])
            blocks[PADDING] = pack(zeros, fields[path])[0]

    def put(self, slots: Array, columns: Mapping[Path, Column]) -> None:
        slots, plain = _flat(slots), []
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
                assert steps.nbytes == len(slots) * field.nbytes
                plain.append((self._starts[path], as_bytes(steps)))
        copy(self._bytes, slots, plain, inward=True)

    def get(self, slots: Array, paths: Iterable[Path]) -> dict[Path, Column]:
        flat, columns, plain = _flat(slots), dict[Path, Column](), []
        for path in paths:
            field = self.fields[path]
            if path in self._blocks:
                columns[path] = Packed(self._blocks[path][flat].reshape(slots.shape), field)
            else:
                columns[path] = steps = np.empty(slots.shape + field.shape, DTYPES[field.dtype])
                plain.append((self._starts[path], as_bytes(steps)))
        copy(self._bytes, flat, plain, inward=False)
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
    HostRows({(): Field("bool")}, 1, ()).get(np.zeros(1), [()])


def _flat(slots: Array) -> Array:
    return slots.ravel().astype(np.int64, copy=False)
