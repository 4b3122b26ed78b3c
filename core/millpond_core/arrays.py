"""The dtypes that can travel, and the bridge between NumPy arrays and torch tensors."""

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from millpond_core.errors import ConfigError

Array: TypeAlias = npt.NDArray[Any]
ALIGNMENT = 64

# NumPy has no bfloat16; a one-member record carries its bits.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
DTYPES: dict[str, np.dtype[Any]] = {"bfloat16": BFLOAT16} | {
    name: np.dtype(name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def to_numpy(value: Any) -> Array:
    """A view of `value` where one is possible, else a copy on the host."""
    if type(value) is np.ndarray and value.dtype.isnative:
        return value
    if isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:
            return value.detach().view(torch.uint16).numpy(force=True).view(BFLOAT16)
        return value.numpy(force=True)
    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def to_tensor(array: Array) -> torch.Tensor:
    """A tensor that shares the array's memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def as_bytes(array: Array) -> Array:
    """Flat, and a view where the array is contiguous."""
    return array.ravel().view(np.uint8)


def frozen(array: Array) -> Array:
    """Contiguous and read-only, as arrays off the wire are, so that one kernel does for all."""
    view = np.ascontiguousarray(array).view()
    view.setflags(write=False)
    return view


def constant(shape: tuple[int, int], value: int, dtype: str) -> Array:
    """A frozen array that holds one value. Small ones are made once."""
    small = shape[0] * shape[1] <= 1 << 16
    return (_constant if small else _constant.__wrapped__)(shape, value, dtype)


@lru_cache(64)
def _constant(shape: tuple[int, int], value: int, dtype: str) -> Array:
    return frozen(np.full(shape, value, dtype))


def word_size(row_bytes: int) -> int:
    return next(size for size in (8, 4, 2, 1) if row_bytes % size == 0)


def as_words(rows: Array) -> Array:
    """[N, ...] as [N, W] integers, to compare and move rows bit for bit whatever their dtype."""
    flat = np.ascontiguousarray(rows).reshape(len(rows), rows.size // max(len(rows), 1))
    if flat.size == 0:
        return np.empty(flat.shape, np.int64)
    return flat.view(f"i{word_size(flat.shape[1] * flat.itemsize)}")


def resolve_device(device: str | torch.device) -> torch.device:
    """The device that a setting names; "auto" is CUDA where there is one."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ConfigError(f'device "{device}" is not "auto", "cpu", "cuda" or "cuda:N"')
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f'device "{device}" is not here: torch sees {torch.cuda.device_count()} CUDA devices'
        )
    return resolved
