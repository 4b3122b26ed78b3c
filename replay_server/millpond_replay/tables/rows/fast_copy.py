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
from millpond_replay.kernel import kernel

_FIELDS = 8  # Each call gets exactly this many, since numba compiles again for each tuple length.
_NO_FIELD = (0, np.empty(0, np.uint8))
_BLOCK_STEPS = 32
_CACHE_LINE_BYTES = 64
_PREFETCHED_BYTES = 256  # The processor fetches the rest of a longer row by itself.


def copy(rows: Array, slots: Array, columns: Sequence[tuple[int, Array]], into_rows: bool) -> None:
    """Copies fields into rows, or out of them.

    Args:
        rows: [all slots, row bytes] of uint8.
        slots: [N] int64. They are not checked.
        columns: For each field, where it starts in a row, and its N steps as flat bytes. These
            views are made read-only.
        into_rows: The direction of the copy.
    """
    if len(slots) == 0:
        return
    for first in range(0, len(columns), _FIELDS):
        group = list(columns[first : first + _FIELDS])
        group += [_NO_FIELD] * (_FIELDS - len(group))
        starts, arrays = zip(*group, strict=True)
        for array in arrays:
            array.setflags(write=False)  # Some are already, and one compilation must do for all.
        _copy(rows, slots, starts, arrays, into_rows)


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


@kernel
def _copy(
    rows: Array, slots: Array, starts: tuple[int, ...], columns: tuple[Array, ...], into_rows: bool
) -> None:
    """Works in blocks of steps, so that the next block's rows are fetched while one is copied."""
    base = np.int64(rows.ctypes.data)
    stride = rows.shape[1]
    steps = len(slots)
    prefetched = min(stride, _PREFETCHED_BYTES)

    def move(row: Any, column: Any, width: int, first: int, last: int) -> None:
        for step in range(first, last):
            target = row + slots[step] * stride
            source = column + step * width
            if not into_rows:
                target, source = source, target
            _memcpy(target, source, width)

    for first in range(0, steps, _BLOCK_STEPS):
        last = min(first + _BLOCK_STEPS, steps)
        for step in range(last, min(last + _BLOCK_STEPS, steps)):
            for offset in range(0, prefetched, _CACHE_LINE_BYTES):
                _prefetch(base + slots[step] * stride + offset)
            _prefetch(base + slots[step] * stride + prefetched - 1)
        for field in range(_FIELDS):
            row = base + starts[field]
            column = np.int64(columns[field].ctypes.data)
            # A width that is written out compiles to one instruction, where others make a call.
            width = len(columns[field]) // steps
            if width == 1:
                move(row, column, 1, first, last)
            elif width == 4:
                move(row, column, 4, first, last)
            elif width == 8:
                move(row, column, 8, first, last)
            elif width:
                move(row, column, width, first, last)
