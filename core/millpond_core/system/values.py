"""Writes a user's values in a form that both TOML and JSON keep, and reads them back.

Strings, finite numbers, lists and mappings with text keys stay as they are. Anything else becomes a
list that starts with a tag, as `(2, 0)` becomes `["$tuple", 2, 0]`.
"""

import datetime
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from millpond_core.errors import ConfigError

_COLLECTIONS = {f"${kind.__name__}": kind for kind in (tuple, set, frozenset)}
_MOMENTS: dict[str, Any] = {
    f"${kind.__name__}": kind for kind in (datetime.datetime, datetime.date, datetime.time)
}


def encode(value: Any, name: str) -> Any:
    """Returns the value as plain data.

    Raises:
        ConfigError: It could not be read back as it is. The message calls it `name`.
    """
    kind = type(value)
    tag = f"${kind.__name__}"
    if kind in (str, bool, int) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [encode(each, name) for each in value]
    if isinstance(value, Mapping):
        if all(type(key) is str for key in value):
            return {key: encode(each, f"{name}.{key}") for key, each in value.items()}
        return ["$dict", *(encode([*item], name) for item in value.items())]
    if value is None:
        return ["$none"]
    if kind is float:
        return [tag, str(value)]
    if kind is _COLLECTIONS.get(tag):
        items = [encode(each, name) for each in value]
        return [tag, *(items if kind is tuple else sorted(items, key=repr))]
    if kind is _MOMENTS.get(tag):
        return [tag, value.isoformat()]
    if isinstance(value, Path):
        return ["$path", str(value)]
    if np := sys.modules.get("numpy"):  # A service must set up its threads before it imports NumPy.
        if kind is np.ndarray and value.dtype.kind in "biufU":
            return [
                "$array",
                str(value.dtype),
                [*value.shape],
                encode(value.ravel().tolist(), name),
            ]
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            return ["$scalar", str(value.dtype), encode(value.item(), name)]
    raise ConfigError(
        f"{name} holds a {kind.__name__}, which cannot be saved or sent to other processes as it "
        "is: give numbers, text, lists, tuples, mappings or NumPy arrays, and make anything else "
        "inside the class or function that you register"
    )


def decode(value: Any, name: str) -> Any:
    """Undoes `encode`. What is not encoded is returned as it is.

    Raises:
        ConfigError: A tag is followed by items that do not suit it.
    """
    if isinstance(value, Mapping):
        return {key: decode(each, f"{name}.{key}") for key, each in value.items()}
    if type(value) is not list:
        return value
    items = [decode(each, name) for each in value]
    if not (items and isinstance(items[0], str) and items[0] in _READERS):
        return items
    try:
        return _READERS[items[0]](*items[1:])
    except (TypeError, ValueError, OverflowError) as error:
        raise ConfigError(f"{name} = {value!r} does not make a {items[0][1:]}: {error}") from None


def _array(dtype: str, shape: list[int], entries: list[Any]) -> Any:
    import numpy as np

    return np.array(entries, dtype).reshape(shape)


def _collector(kind: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *items: kind(items)


_READERS: dict[str, Callable[..., Any]] = {
    "$none": lambda: None,
    "$float": float,
    "$path": Path,
    "$dict": _collector(dict),
    "$array": _array,
    "$scalar": lambda dtype, entry: _array(dtype, [], [entry])[()],
    **{tag: _collector(kind) for tag, kind in _COLLECTIONS.items()},
    **{tag: kind.fromisoformat for tag, kind in _MOMENTS.items()},
}
