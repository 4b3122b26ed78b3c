"""Operations on steps that stay where they are: in a NumPy array, or in a tensor on a GPU.

Indices and flags are always NumPy arrays. Torch is imported only once a tensor has turned up.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from millpond_core.data.arrays import DTYPES, Array, as_words, to_numpy

Placed: TypeAlias = Any
"""A NumPy array, or a tensor on a GPU."""

K = TypeVar("K")


def to_placed(value: Any) -> Placed:
    """Does what `to_numpy` does, except that a tensor on a GPU stays there."""
    if type(value) is np.ndarray and value.dtype.isnative:
        return value
    if _can_stay(value):
        return value.detach().resolve_conj().resolve_neg()
    return to_numpy(value)


def is_on_gpu(steps: Placed) -> bool:
    return not isinstance(steps, np.ndarray)


def only_gpu_of(values: Iterable[Any]) -> Any:
    """Returns the GPU that some of the values are on, if the others are all NumPy arrays."""
    others = [each for each in values if not isinstance(each, np.ndarray)]
    gpus = {each.device if _can_stay(each) else None for each in others}
    return gpus.pop() if len(gpus) == 1 else None


def dtype_name(tensor: Placed) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def viewed(memory: Placed, dtype: str, shape: tuple[int, ...]) -> Placed:
    """Returns bytes on a GPU as a tensor of this dtype and shape."""
    return _gpu().viewed(memory, dtype, shape)


def fetched(values: Mapping[K, Placed]) -> dict[K, Array]:
    """Returns every value on the host, at the cost of one download from each GPU."""
    arrays = dict(values)
    tensors = {key: each for key, each in values.items() if is_on_gpu(each)}
    for gpu in {each.device for each in tensors.values()}:
        there = {key: each for key, each in tensors.items() if each.device == gpu}
        arrays.update(zip(there, _gpu().fetched([*there.values()]), strict=True))
    return arrays


def beside(steps: Placed, other: Placed) -> Placed:
    """Returns `steps` in the place where `other` is."""
    return to_numpy(steps) if isinstance(other, np.ndarray) else _gpu().moved(steps, other.device)


def picked(steps: Placed, *index: Array) -> Placed:
    """Returns a copy of `steps[index]`, given an array of integers for each leading axis."""
    if not isinstance(steps, np.ndarray):
        return _gpu().picked(steps, index)
    return steps.take(index[0], axis=0) if len(index) == 1 else steps[index]


def assign(steps: Placed, index: Array, values: Placed) -> None:
    """Does `steps[index] = values`. The two are in one place."""
    if not isinstance(steps, np.ndarray):
        _gpu().assign(steps, index, values)
    else:
        steps[index] = values


def rows_differ(these: Placed, those: Placed) -> Array:
    """Compares two [N, ...] in one place bit for bit, and returns [N] flags."""
    if is_on_gpu(these):
        return np.asarray(_gpu().rows_differ(these, those))
    return np.asarray((as_words(these) != as_words(those)).any(axis=1))


def _can_stay(value: Any) -> bool:
    torch: Any = sys.modules.get("torch")
    tensor_type: Any = getattr(torch, "Tensor", ())
    return (
        isinstance(value, tensor_type)
        and value.is_cuda
        and value.layout == torch.strided
        and not value.is_nested
        and dtype_name(value) in DTYPES
    )


def _gpu() -> Any:
    from millpond_core.tensors import gpu_steps

    return gpu_steps
