"""The compiled copy between columns and scattered rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from millpond_core.arrays import Array
from millpond_replay.kernel import kernel

_FIELDS = 8  # in one call: numba compiles again for each length of a tuple
_BLOCK, _LINE, _FETCHED = 32, 64, 256  # steps; and bytes of a cache line, and fetched of a row
_NOTHING = np.empty(0, np.uint8)


def copy(rows: Array, slots: Array, columns: Sequence[tuple[int, Array]], inward: bool) -> None:
    """`columns` are flat bytes with a step for each slot, each after its start in a row."""
    for first in range(0, len(columns) * bool(len(slots)), _FIELDS):
        group = [*columns[first : first + _FIELDS], *[(0, _NOTHING)] * _FIELDS][:_FIELDS]
        starts, arrays = zip(*group, strict=True)
        for array in arrays:
            array.setflags(write=False)  # as some are: one kernel then does for all
        _copy(rows, slots, starts, arrays, inward)


@intrinsic  # type: ignore[untyped-decorator]
def _memcpy(typing: Any, to: Any, at: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, at = (builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[:2])
        cgutils.raw_memcpy(builder, to, at, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(typing: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        at = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        builder.call(hint, [at, *map(cgutils.int32_t, (0, 3, 1))])  # data, to be read and kept

    return types.void(types.int64), generate


@kernel
def _copy(
    rows: Array, slots: Array, starts: tuple[int, ...], columns: tuple[Array, ...], inward: bool
) -> None:
    """In blocks of steps, so that the next block's rows are on their way while one is copied."""
    base, stride, steps = np.int64(rows.ctypes.data), rows.shape[1], len(slots)

    def move(row: Any, column: Any, width: int, first: int, last: int) -> None:
        for step in range(first, last):
            to, at = row + slots[step] * stride, column + step * width
            if not inward:
                to, at = at, to
            _memcpy(to, at, width)

    for first in range(0, steps, _BLOCK):
        last = min(first + _BLOCK, steps)
        for step in range(last, min(last + _BLOCK, steps)):
            for offset in range(0, min(stride, _FETCHED), _LINE):
                _prefetch(base + slots[step] * stride + offset)
            _prefetch(base + slots[step] * stride + min(stride, _FETCHED) - 1)
        for field in range(_FIELDS):
            row, column = base + starts[field], np.int64(columns[field].ctypes.data)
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
