"""Rows in the host's memory, which is taken only as they are written.

A step's fields lie side by side, so that a window costs one or two cache misses a step.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from millpond_core.data.arrays import DTYPES, Array, aligned, as_bytes
from millpond_core.data.batch import Column
from millpond_core.data.chunk import Chunk
from millpond_core.data.compression import BLOCK_OVERHEAD, Packed, is_packed, pack
from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath
from millpond_replay.tables.rows import fast_copy
from millpond_replay.tables.rows.base import PADDING, Backing, Rows, grown

_REMEMBERED_LAYOUTS = 64


class _Layout(NamedTuple):
    """Where the raw columns of one `get` lie in their buffer, which has `size` bytes."""

    for_gather: Array
    offsets: dict[KeyPath, int]
    size: int


class HostBacking(Backing):
    def __init__(self, device: torch.device, packed: dict[KeyPath, float]) -> None:
        super().__init__(device, packed)
        # These are of the blocks that were put since their ratios were last taken, by field.
        self._recent_blocks: Counter[KeyPath] = Counter()
        self._recent_ratio_sums = dict.fromkeys(packed, 0.0)

    def rows(self, fields: Mapping[KeyPath, Field], size: int) -> Rows:
        return HostRows(fields, size, self)

    def storable(self, chunk: Chunk) -> Chunk:
        return chunk.on_host().packed_as(self.packed)

    def flush(self) -> None:
        """Does nothing, since each put is done when it returns."""

    def count_blocks(self, path: KeyPath, field: Field, sizes: Array, replaced: Array) -> None:
        """Notes the sizes of new blocks, and of those that they replace."""
        added = int(sizes.sum())
        self.block_bytes += added - int(replaced.sum())
        self._recent_blocks[path] += len(sizes)
        self._recent_ratio_sums[path] += added / field.nbytes

    def take_recent_ratios(self, least_blocks: int) -> dict[KeyPath, float] | None:
        """Returns each field's compression ratio in its recent blocks, and starts counting anew.

        It returns None, and goes on counting, until some field has had `least_blocks` blocks.
        """
        if max(self._recent_blocks.values(), default=0) < least_blocks:
            return None
        sums = self._recent_ratio_sums
        measured = {
            path: sums[path] / count for path, count in self._recent_blocks.items() if count
        }
        self._recent_blocks.clear()
        self._recent_ratio_sums = dict.fromkeys(sums, 0.0)
        return self.packed | measured


class HostRows(Rows):
    def __init__(self, fields: Mapping[KeyPath, Field], size: int, backing: HostBacking) -> None:
        super().__init__(fields, size)
        self._backing = backing
        packed = backing.packed
        self._starts: dict[KeyPath, int] = {}  # Where each raw field starts in a row.
        width = 0
        for path, field in fields.items():
            if path not in packed:
                self._starts[path] = width
                width += field.nbytes
        self._bytes = np.zeros((size, width), np.uint8)
        self._layouts: dict[tuple[int, tuple[KeyPath, ...]], _Layout] = {}
        self._blocks = {path: np.empty(size, object) for path in fields if path in packed}
        self._block_sizes = {path: np.zeros(size, np.uint32) for path in self._blocks}
        for path, blocks in self._blocks.items():
            zeros = np.zeros((1, *fields[path].shape), DTYPES[fields[path].dtype])
            blocks[PADDING] = pack(zeros, fields[path])[0]

    def put(self, slots: Array, columns: Mapping[KeyPath, Column]) -> None:
        slots = _flat(slots)
        raw = []
        for path, column in columns.items():
            field = self.fields[path]
            steps = column.blocks if isinstance(column, Packed) else column
            assert isinstance(steps, np.ndarray)
            if path in self._blocks:
                self._put_blocks(slots, path, steps if is_packed(steps) else pack(steps, field))
            else:
                assert steps.nbytes == len(slots) * field.nbytes
                column_bytes = as_bytes(steps)
                column_bytes.setflags(write=False)
                raw.append((self._starts[path], column_bytes))
        fast_copy.scatter(self._bytes, slots, raw)

    def get(self, slots: Array, paths: Iterable[KeyPath]) -> dict[KeyPath, Column]:
        paths = tuple(paths)
        layout = self._layouts.get((slots.size, paths)) or self._new_layout(slots.size, paths)
        buffer = np.empty(layout.size, np.uint8)
        fast_copy.gather(self._bytes, _flat(slots), layout.for_gather, buffer)
        columns: dict[KeyPath, Column] = {}
        for path in paths:
            field = self.fields[path]
            if path in self._blocks:
                columns[path] = Packed(self._blocks[path][_flat(slots)].reshape(slots.shape), field)
            else:
                shape = slots.shape + field.shape
                columns[path] = np.ndarray(shape, DTYPES[field.dtype], buffer, layout.offsets[path])
        return columns

    def patch(self, column: Column, places: Array, slots: Array, path: KeyPath) -> None:
        if isinstance(column, Packed):
            column.blocks.ravel()[places] = self._blocks[path][slots]
        elif (width := self.fields[path].nbytes) and isinstance(column, np.ndarray):
            steps = as_bytes(column).reshape(-1, width)
            fast_copy.patch(steps, places, self._bytes, slots, self._starts[path])

    def grow(self, size: int) -> None:
        self.size = size
        self._bytes = grown(self._bytes, size)
        self._blocks = {path: grown(blocks, size) for path, blocks in self._blocks.items()}
        self._block_sizes = {path: grown(sizes, size) for path, sizes in self._block_sizes.items()}

    def _new_layout(self, steps: int, paths: tuple[KeyPath, ...]) -> _Layout:
        offsets = {}
        size = 0
        for path in filter(self._starts.__contains__, paths):
            offsets[path] = size
            size += aligned(steps * self.fields[path].nbytes)
        table = [(self._starts[path], self.fields[path].nbytes, at) for path, at in offsets.items()]
        layout = _Layout(np.array(table, np.int64).reshape(-1, 3), offsets, size)
        if len(self._layouts) >= _REMEMBERED_LAYOUTS:
            self._layouts.clear()
        self._layouts[steps, paths] = layout
        return layout

    def _put_blocks(self, slots: Array, path: KeyPath, blocks: Array) -> None:
        sizes = np.fromiter(map(len, blocks.flat), np.uint32, blocks.size) + BLOCK_OVERHEAD
        self._backing.count_blocks(path, self.fields[path], sizes, self._block_sizes[path][slots])
        self._blocks[path][slots] = blocks.ravel()
        self._block_sizes[path][slots] = sizes


def _flat(slots: Array) -> Array:
    return slots.ravel().astype(np.int64, copy=False)
