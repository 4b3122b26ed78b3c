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


def load_arrays(payload: bytes) -> dict[str, Array]:
    """Returns the weights of a safetensors file as arrays, with float32 for bfloat16."""
    return with_ties(payload, _read_arrays)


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


def with_ties(payload: bytes, load: Callable[[bytes], dict[str, T]]) -> dict[str, T]:
    """Reads a file with `load`, and puts back the names that `without_ties` left out."""
    try:
        weights = load(payload)
    except safetensors.SafetensorError as error:
        raise MillpondError(f"the published policy is not a safetensors file: {error}") from None
    # The library gives the metadata only of a file on a disk.
    header_end = _HEADER_SIZE_BYTES + int.from_bytes(payload[:_HEADER_SIZE_BYTES], "little")
    metadata = json.loads(payload[_HEADER_SIZE_BYTES:header_end]).get("__metadata__") or {}
    tied = json.loads(metadata.get(_TIED, "{}"))
    return weights | {name: weights[home] for name, home in tied.items()}


def _read_arrays(payload: bytes) -> dict[str, Array]:
    """Does what `safetensors.numpy.load` does, which fails on bfloat16."""
    arrays = {}
    for name, entry in safetensors.deserialize(payload):  # type: ignore[no-untyped-call]
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise MillpondError(f'weight "{name}" is {entry["dtype"]}, which NumPy does not have')
        arrays[name] = widened(np.frombuffer(entry["data"], dtype)).reshape(entry["shape"])
    return arrays
