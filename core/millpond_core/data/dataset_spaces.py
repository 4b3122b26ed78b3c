"""A Minari dataset's spaces, read from their JSON with neither Minari nor Gymnasium."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.tree import KeyPath

ORIGINAL_KEYS = "original_keys"
"""This entry of a dataset's metadata gives back each key that had to be escaped for HDF5."""


class Entry(NamedTuple):
    """What a space that is not nested says of its values. Both bounds are in it."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    low: Array
    high: Array


def declared_entries(text: str, prefix: KeyPath) -> dict[KeyPath, Entry | None]:
    """Returns each entry of a space by its key path. One that is text is None."""

    def entries(space: dict[str, Any], path: KeyPath) -> dict[KeyPath, Entry | None]:
        if (inside := space.get("subspaces")) is None:
            return {path: _entry(space)}
        parts = inside.items() if isinstance(inside, dict) else enumerate(inside)
        return {p: e for key, part in parts for p, e in entries(part, (*path, str(key))).items()}

    return entries(json.loads(text), prefix)


def renamed(space: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Returns a space in Minari's plain form, with new names for those keys of its Dicts."""
    match space.get("subspaces"):
        case dict(parts):
            inside: Any = {names.get(key, key): renamed(each, names) for key, each in parts.items()}
        case list(parts):
            inside = [renamed(each, names) for each in parts]
        case _:
            return space
    return space | {"subspaces": inside}


def _entry(space: dict[str, Any]) -> Entry | None:
    dtype = np.dtype(space.get("dtype", "int8"))
    match space["type"]:
        case "Box":
            low, high = (np.reshape(space[end], space["shape"]) for end in ("low", "high"))
        case "Discrete" | "MultiDiscrete":
            low = np.asarray(space["start"])
            high = low + space.get("n", space.get("nvec")) - 1
        case "MultiBinary":
            low, high = np.zeros(space["n"]), np.ones(space["n"])
        case _:
            return None
    return Entry(dtype, low.shape, low, high)
