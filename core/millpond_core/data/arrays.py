"""The dtypes that can travel, and small operations on NumPy arrays."""

import sys
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

ALIGNMENT = 64
"""Arrays that share a buffer each start at a multiple of this many bytes."""

BFLOAT16 = np.dtype([("bfloat16", "<u2")])
"""NumPy has no bfloat16, so a record of one member carries its bits."""

DTYPES: dict[str, np.dtype[Any]] = {"bfloat16": BFLOAT16} | {
    name: np.dtype(name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_BYTE = DTYPES["uint8"]
_LARGEST_CACHED_CONSTANT = 1 << 16


def to_numpy(value: Any) -> Array:
    """Returns an array, a tensor or a list as a NumPy array, sharing its memory where possible."""
    if type(value) is np.ndarray and value.dtype.isnative:
        return value
    if type(value) in (bool, int, float):
        return np.array(value)
    # A tensor can exist only if its owner has imported torch, so it is never imported here.
    torch: Any = sys.modules.get("torch")
    tensor_type: Any = getattr(torch, "Tensor", ())
    if isinstance(value, tensor_type):
        if value.dtype == torch.bfloat16:
            return np.asarray(value.detach().view(torch.uint16).numpy(force=True).view(BFLOAT16))
        array: Array = value.numpy(force=True)
        return array
    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def widen_bfloat16(array: Array) -> Array:
    """Converts bfloat16 to float32, of which it is the upper half."""
    return np.asarray(array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def widened(array: Array) -> Array:
    """Returns an array that NumPy can compute with: the same one, unless it is bfloat16."""
    return widen_bfloat16(array) if array.dtype == BFLOAT16 else array


def aligned(size: int) -> int:
    """Rounds a number of bytes up to a multiple of `ALIGNMENT`."""
    return size + -size % ALIGNMENT


def as_bytes(array: Array) -> Array:
    """Returns the array's bytes, flat. They are a view of it if it is contiguous."""
    return array.ravel().view(_BYTE)


def frozen(array: Array) -> Array:
    """Returns the array contiguous and read-only, as arrays off the wire are.

    Numba compiles a function again for writable arrays, so this lets one compilation do for all.
    """
    flags = array.flags
    if flags.c_contiguous and not flags.writeable:
        return array
    view = np.ascontiguousarray(array).view()
    view.setflags(write=False)
    return view


def constant(shape: tuple[int, int], value: float, dtype: str) -> Array:
    """Returns a frozen array that is filled with one value. Small ones are made only once."""
    if shape[0] * shape[1] <= _LARGEST_CACHED_CONSTANT:
        return _cached_constant(shape, value, dtype)
    return _new_constant(shape, value, dtype)


def _new_constant(shape: tuple[int, int], value: float, dtype: str) -> Array:
    return frozen(np.full(shape, value, dtype))


_cached_constant = lru_cache(64)(_new_constant)


def word_size(row_bytes: int) -> int:
    """Returns the size of the widest integer that a row of this many bytes is made of."""
    return next(size for size in (8, 4, 2, 1) if row_bytes % size == 0)


def as_words(rows: Array) -> Array:
    """Views [N, ...] as [N, W] integers, to compare rows bit for bit whatever their dtype."""
    flat = np.ascontiguousarray(rows).reshape(len(rows), rows.size // max(len(rows), 1))
    if flat.size == 0:
        return np.empty(flat.shape, np.int64)
    return flat.view(f"i{word_size(flat.shape[1] * flat.itemsize)}")
