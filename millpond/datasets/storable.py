"""Puts a table's spaces, keys and values into forms that Minari can store and read back."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

import numpy as np
from gymnasium import spaces

from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath, Tree
from millpond_core.policies.spaces.entries import ARRAY_SPACES, Space, parts


def fits(space: Space | None, fields: Tree) -> bool:
    """Says whether each of these fields is an entry of the space, which may have others."""
    if isinstance(fields, Field):
        return isinstance(space, ARRAY_SPACES) and space.shape == fields.shape
    inside = _parts_of(space)
    return all(fits(inside.get(key), each) for key, each in fields.items())


def escaped_keys(paths: Iterable[KeyPath]) -> dict[str, str]:
    """Returns a stand-in for each key that HDF5 would take for a path, such as "walker/joints"."""
    keys = {key for path in paths for key in path}
    escaped: dict[str, str] = {}
    for key in sorted(keys):
        if key in ("", ".") or "/" in key or "\0" in key:
            name = quote(key, safe="")
            while name in ("", ".") or name in keys or name in escaped.values():
                name += "%"
            escaped[key] = name
    return escaped


def storable_space(known: Space | None, fields: Tree, escaped: Mapping[str, str]) -> Space:
    """Returns the space of these fields, with all that Minari can keep of what is `known` of it.

    A OneOf or a Branching becomes a Dict of its entries. A field that is not known gets a Box that
    has every value of its dtype.
    """
    if isinstance(fields, Field):
        return known if known is not None and fits(known, fields) else _widest_box(fields)
    inside = _parts_of(known)
    keys = [key for key in inside | dict(fields) if key in fields]
    made = {key: storable_space(inside.get(key), fields[key], escaped) for key in keys}
    if isinstance(known, spaces.Tuple) and made.keys() == inside.keys():
        return spaces.Tuple(made.values())
    return spaces.Dict([(escaped.get(key, key), each) for key, each in made.items()])


def storable_values(values: Tree, space: Space | None, escaped: Mapping[str, str]) -> Any:
    """Returns a table's values nested as their `storable_space` is. Infos have no space."""
    if not isinstance(values, Mapping):
        return values
    inside = _parts_of(space)
    by_name = {escaped.get(key, key): each for key, each in values.items()}
    made = {
        name: storable_values(by_name[name], inside.get(name), escaped)
        for name in inside or by_name
    }
    return tuple(made.values()) if isinstance(space, spaces.Tuple) else made


def _parts_of(space: Space | None) -> dict[str, Space]:
    return {} if space is None else parts(space) or {}


def _widest_box(field: Field) -> Space:
    dtype: Any = np.dtype("float32" if field.dtype == "bfloat16" else field.dtype).type
    if field.dtype == "bool":
        return spaces.Box(0, 1, field.shape, dtype)
    if issubclass(dtype, np.integer):
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, field.shape, dtype)
    return spaces.Box(-np.inf, np.inf, field.shape, dtype)
