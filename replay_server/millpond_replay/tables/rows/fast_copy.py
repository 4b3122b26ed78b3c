"""The compiled copy between columns and scattered rows.

This module exists only for speed. It does `rows[slots, start : start + width] = column`, or the
reverse, for several fields in one pass that prefetches the rows. NumPy would visit each row once
for each field, and the copy is the largest part of a draw.

Numba has no public memcpy or prefetch, so this is also the one place that uses its internal
`cgutils`. tests/replay/test_rows.py holds the copy to NumPy's indexing.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from millpond_core.data.arrays import Array
from millpond_core.tensors.kernel import inlined, kernel, long_kernel

_FIELDS = 8  # Each call gets exactly this many, since numba compiles again for each tuple length.
_NO_FIELD = (0, np.frombuffer(b"", np.uint8))
_BLOCK_ROWS = 32
_CACHE_LINE_BYTES = 64
_PREFETCHED_BYTES = 256  # The processor fetches the rest of a longer row by itself.
_LONG_COPY_BYTES = 4 << 20


def scatter(rows: Array, slots: Array, columns: Sequence[tuple[int, Array]]) -> None:
    """Copies fields into rows.

    Args:
        rows: [all slots, row bytes] of uint8.
        slots: [N] int64. They are not checked.
        columns: For each field, where it starts in a row, and its N steps as flat, read-only bytes.
    """
    if len(slots) == 0:
        return
    copy = _scatter if len(slots) * rows.shape[1] < _LONG_COPY_BYTES else _long_scatter
    for first in range(0, len(columns), _FIELDS):
        group = columns[first : first + _FIELDS]
        starts, arrays = zip(*group, *[_NO_FIELD] * (_FIELDS - len(group)), strict=True)
        copy(rows, slots, starts, arrays)


def gather(rows: Array, slots: Array, layout: Array, buffer: Array) -> None:
    """Copies fields out of rows, into one buffer of bytes.

    `rows` and `slots` are as for `scatter`. `layout` is [fields, 3] int64: where each field starts
    in a row, its width, and where its column starts in the buffer.
    """
    (_gather if len(buffer) < _LONG_COPY_BYTES else _long_gather)(rows, slots, layout, buffer)


@kernel
def patch(steps: Array, places: Array, rows: Array, slots: Array, start: int) -> None:
    """Is `steps[places] = rows[slots, start : start + width]`, for [N, width] uint8 `steps`."""
    width = steps.shape[1]
    for each in range(len(places)):
        _memcpy(steps[places[each]].ctypes.data, rows[slots[each], start:].ctypes.data, width)


def compile_now() -> None:
    """Compiles the copies, so that the first chunk does not wait for that."""
    rows = np.zeros((1, 1), np.uint8)
    slots = np.zeros(1, np.int64)
    for copy_in, copy_out in ((_scatter, _gather), (_long_scatter, _long_gather)):
        copy_in(rows, slots, *zip(*[_NO_FIELD] * _FIELDS, strict=True))
        copy_out(rows, slots, np.zeros((0, 3), np.int64), rows[0])
    patch(rows, slots[:0], rows, slots[:0], 0)


@intrinsic  # type: ignore[untyped-decorator]
def _memcpy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        # The three numbers say that it will be read, should stay in the cache, and is data.
        builder.call(hint, [pointer, *map(cgutils.int32_t, (0, 3, 1))])

    return types.void(types.int64), generate


@inlined
def _copy_piece(
    block: Array, in_rows: int, stride: int, in_column: int, width: int, size: int, into_rows: bool
) -> None:
    """Copies `size` bytes of each step of one field, which has `width` bytes a step.

    `in_rows` is the address of those bytes in slot 0, and `in_column` in the block's first step.
    """
    for step in range(len(block)):
        in_row = in_rows + block[step] * stride
        in_step = in_column + step * width
        if into_rows:
            _memcpy(in_row, in_step, size)
        else:
            _memcpy(in_step, in_row, size)


@inlined
def _copy(rows: Array, slots: Array, layout: Array, columns: Any, into_rows: bool) -> None:
    """`layout` is as for `gather`, with its columns counted from the address `columns`.

    It copies a block of rows one field at a time, while the next block is being fetched.
    """
    base = np.int64(rows.ctypes.data)
    stride = rows.shape[1]
    prefetched = min(stride, _PREFETCHED_BYTES)
    for first in range(0, len(slots), _BLOCK_ROWS):
        block = slots[first : first + _BLOCK_ROWS]
        for slot in slots[first + _BLOCK_ROWS : first + 2 * _BLOCK_ROWS]:
            for offset in range(0, prefetched, _CACHE_LINE_BYTES):
                _prefetch(base + slot * stride + offset)
            _prefetch(base + slot * stride + prefetched - 1)
        for field in range(len(layout)):
            start = base + layout[field, 0]
            width = layout[field, 1]
            column = columns + layout[field, 2] + first * width
            # A width that is written out compiles to one instruction, where others make a call.
            if width == 4:
                _copy_piece(block, start, stride, column, 4, 4, into_rows)
            elif width == 1:
                _copy_piece(block, start, stride, column, 1, 1, into_rows)
            elif width == 8:
                _copy_piece(block, start, stride, column, 8, 8, into_rows)
            elif 16 <= width <= 128:
                for piece in range(0, width, 16):
                    at = min(piece, width - 16)  # The last piece may overlap the one before.
                    _copy_piece(block, start + at, stride, column + at, width, 16, into_rows)
            else:
                _copy_piece(block, start, stride, column, width, width, into_rows)


@kernel
def _scatter(rows: Array, slots: Array, starts: Any, columns: Any) -> None:
    layout = np.empty((_FIELDS, 3), np.int64)
    count = 0
    for field in range(_FIELDS):
        if len(columns[field]):
            layout[count, 0] = starts[field]
            layout[count, 1] = len(columns[field]) // len(slots)
            layout[count, 2] = columns[field].ctypes.data
            count += 1
    _copy(rows, slots, layout[:count], np.int64(0), True)


@kernel
def _gather(rows: Array, slots: Array, layout: Array, buffer: Array) -> None:
    _copy(rows, slots, layout, np.int64(buffer.ctypes.data), False)


@long_kernel
def _long_scatter(rows: Array, slots: Array, starts: Any, columns: Any) -> None:
    _scatter(rows, slots, starts, columns)


@long_kernel
def _long_gather(rows: Array, slots: Array, layout: Array, buffer: Array) -> None:
    _gather(rows, slots, layout, buffer)
