"""Published weights as a safetensors file: NumPy arrays in and out, and tied weights once."""

import json
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from millpond_core.data.arrays import BFLOAT16, Array, widened
from millpond_core.errors import MillpondError, check_name

T = TypeVar("T")

_TIED = "millpond_tied"
_HEADER_SIZE_BYTES = 8
_ALIGNMENT = 8
_DTYPES: dict[str, Any] = {
    "BOOL": bool,
    "BF16": BFLOAT16,
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "C64": "<c8",
}


def dump_arrays(weights: Mapping[str, Array]) -> bytes:
    """Returns arrays by name as the bytes of a safetensors file."""
    for name in weights:
        check_name("weight", name)
    distinct, metadata = without_ties(weights, lambda array: str(array.__array_interface__))
    try:
        arrays = {name: np.asarray(each, order="C") for name, each in distinct.items()}
        return safetensors.numpy.save(arrays, metadata)
    except safetensors.SafetensorError as error:
        raise MillpondError(f"these weights cannot be published: {error}") from None


def load_arrays(payload: Array) -> dict[str, Array]:
    """Returns the weights of a safetensors file as arrays, with float32 for bfloat16."""
    return read_in_place(payload, _as_array)


def without_ties(
    weights: Mapping[str, T], memory_of: Callable[[T], Hashable]
) -> tuple[dict[str, T], dict[str, str] | None]:
    """Returns the weights with each under its first name alone, and the metadata for the others.

    Weights are tied if `memory_of` gives the same for them.
    """
    first_names: dict[Hashable, str] = {}
    homes = {name: first_names.setdefault(memory_of(each), name) for name, each in weights.items()}
    tied = {name: home for name, home in homes.items() if name != home}
    distinct = {name: each for name, each in weights.items() if name not in tied}
    return distinct, {_TIED: json.dumps(tied)} if tied else None


def read_in_place(payload: Array, view: Callable[[Array, str, list[int]], T]) -> dict[str, T]:
    """Returns a file's weights, with the names that `without_ties` left out.

    The library would copy the bytes twice, in every actor. These weights lie in `payload` itself.

    Args:
        payload: The bytes of a safetensors file.
        view: Makes a weight from its bytes, the file's name for its dtype, and its shape.
    """
    try:
        start = _HEADER_SIZE_BYTES + int.from_bytes(payload[:_HEADER_SIZE_BYTES].data, "little")
        header = json.loads(payload[_HEADER_SIZE_BYTES:start].tobytes())
        tied = json.loads((header.pop("__metadata__", None) or {}).get(_TIED, "{}"))
        # The format lets a header have any length, and torch needs its numbers aligned.
        data = payload[start:].copy() if start % _ALIGNMENT else payload[start:]
        weights = {
            name: view(data[slice(*entry["data_offsets"])], entry["dtype"], entry["shape"])
            for name, entry in header.items()
        }
        return weights | {name: weights[home] for name, home in tied.items()}
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise MillpondError(f"the published policy is not a safetensors file: {error!r}") from None


def _as_array(data: Array, dtype: str, shape: list[int]) -> Array:
    if dtype not in _DTYPES:
        raise MillpondError(f"the published policy has {dtype}, which NumPy does not have")
    return widened(data.view(_DTYPES[dtype])).reshape(shape)
