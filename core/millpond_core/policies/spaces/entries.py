"""Nested spaces as named entries, and the conversion of an environment's values to and from those.

Inside Millpond, an observation or an action is an array or nested dicts of arrays:

| Space | Its entries |
| --- | --- |
| Dict | Its keys, as strings. |
| Tuple | "0", "1" and so on. |
| OneOf | "index", and then "0", "1" and so on. Only the one that "index" names means anything. |
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from millpond_core.data.arrays import Array
from millpond_core.data.tree import KeyPath, Tree, dotted, map_tree, nest
from millpond_core.errors import ConfigError, MillpondError, suggest

Space: TypeAlias = spaces.Space[Any]

INDEX = "index"
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
"""The spaces whose values are one array each."""

EXTREME_BOUND = 1e6
"""People write a bound this large to mean that there is none."""


class SafetyClip(spaces.Box):
    """Actions whose bounds only guard against outliers, and say nothing of their usual size."""

    def __repr__(self) -> str:
        return f"{super().__repr__()}, as a safety clip"


def parts(space: Space) -> dict[str, Space] | None:
    """Returns the spaces directly inside a nested one, by name, or None if it is not nested."""
    if isinstance(space, spaces.Dict):
        return {str(key): part for key, part in space.items()}
    if not isinstance(space, spaces.Tuple | spaces.OneOf):
        return None
    numbered = {str(number): part for number, part in enumerate(space.spaces)}
    if isinstance(space, spaces.OneOf):
        return {INDEX: spaces.Discrete(len(numbered)), **numbered}
    return numbered


def entries(space: Space, prefix: KeyPath = ()) -> dict[KeyPath, Any]:
    """Returns the space of each array in a space, by its key path."""
    inside = parts(space)
    if inside is None:
        return {prefix: space}
    found: dict[KeyPath, Any] = {}
    for name, part in inside.items():
        found |= entries(part, (*prefix, name))
    return found


def is_plain(space: Space) -> bool:
    """Tells whether an environment's values for this space are already in Millpond's form."""
    if isinstance(space, spaces.Dict):
        return all(isinstance(key, str) and is_plain(part) for key, part in space.items())
    return parts(space) is None


def bounds(space: Space) -> tuple[Any, Any]:
    """Returns the lowest and the highest value in a space that is not nested. Both are in it."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + (space.n - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + (space.nvec - 1)
    assert isinstance(space, spaces.MultiBinary), f"{space} has no bounds"
    return 0, 1


def real_bounds(box: spaces.Box) -> tuple[Array, Array]:
    """Returns a Box's bounds as float64, with infinity for those that are extreme.

    A bound is extreme if it is a million times as far from zero as the Box is, and at least a
    million, or if it is the largest number of a float dtype. So are those of a `SafetyClip`.
    """
    if isinstance(box, SafetyClip):
        return np.full(box.shape, -np.inf), np.full(box.shape, np.inf)
    low = box.low.astype(np.float64)
    high = box.high.astype(np.float64)
    distance = np.abs(np.clip(0, low, high))
    extreme = EXTREME_BOUND * np.clip(distance, 1, 1e100)
    if box.dtype.kind == "f":
        extreme = np.minimum(extreme, float(np.finfo(box.dtype.name).max))
    return np.where(low <= -extreme, -np.inf, low), np.where(high >= extreme, np.inf, high)


def fits(values: Array, dtype: np.dtype[Any]) -> bool:
    """Tells whether values can take a dtype. Only a float may be rounded on the way."""
    if values.dtype == dtype:
        return True
    if dtype.kind == "f":
        return np.can_cast(values.dtype, dtype, "same_kind")
    with np.errstate(invalid="ignore"):
        return values.dtype.kind in "biuf" and bool((values.astype(dtype) == values).all())


def placeholder(space: Space) -> Tree:
    """Returns a value of the space in Millpond's form: zeros, or what is nearest to them."""
    arrays = {}
    for path, entry in entries(space).items():
        nearest = np.clip(np.zeros(entry.shape, entry.dtype), *bounds(entry))
        arrays[path] = np.asarray(nearest, entry.dtype)
    return nest(arrays)


def without(space: Space, names: Sequence[str]) -> Space:
    """Returns an observation space without the Dict entries that `env.drop_obs` names.

    Raises:
        ConfigError: A name is not that of an entry of a Dict.
    """
    known: list[str] = []

    def kept(space: Space, path: KeyPath) -> Space:
        if isinstance(space, spaces.Dict):
            paths = {key: (*path, str(key)) for key in space}
            known.extend(map(dotted, paths.values()))
            inside = [(key, kept(space[key], paths[key])) for key in space]
            return spaces.Dict([pair for pair in inside if dotted(paths[pair[0]]) not in names])
        if isinstance(space, spaces.Tuple | spaces.OneOf):
            return type(space)([kept(each, (*path, str(n))) for n, each in enumerate(space.spaces)])
        return space

    if not names:
        return space
    result = kept(space, ())
    for name in names:
        if name not in known:
            raise ConfigError(
                f'env.drop_obs has "{name}", but no Dict of the observation has such an entry '
                f"once any env.wrappers are on{suggest(name, known)}"
            )
    return result


def from_env(space: Space, value: Any, batched: bool = False) -> Tree:
    """Converts an environment's value to Millpond's form. It leaves out what the space lacks.

    Args:
        space: The space of one lane.
        value: One lane's value. Parts that are in Millpond's form already stay as they are.
        batched: Whether `value` is that of a whole Gymnasium vector instead.

    Raises:
        MillpondError: The value is not nested as the space is.
    """
    inside = parts(space)
    if inside is None:
        return value
    if isinstance(value, Mapping):
        given = {str(key): part for key, part in value.items()}
    elif isinstance(space, spaces.OneOf) and batched:
        lanes = [from_env(space, lane) for lane in value]
        return map_tree(lambda *rows: np.stack(rows), *lanes)
    elif isinstance(space, spaces.OneOf) and _has_length(value, 2) and str(value[0]) in inside:
        index, chosen = value
        given = {name: placeholder(part) for name, part in inside.items()}
        given |= {INDEX: index, str(index): chosen}
    elif isinstance(space, spaces.Tuple) and _has_length(value, len(inside)):
        given = dict(zip(inside, value, strict=True))
    else:
        raise MillpondError(f"{value!r:.200} is not nested as its space is, {space}")
    converted = {}
    for name, part in inside.items():
        if name in given:
            converted[name] = from_env(part, given[name], batched)
        elif entries(part):
            raise MillpondError(f'a value with the entries {sorted(given)} lacks "{name}"')
    return converted


def to_env(space: Space, tree: Tree, batched: bool = False) -> Any:
    """Undoes `from_env`. The result is a copy, with the dtypes and the keys of the space."""
    if isinstance(space, ARRAY_SPACES):
        array = np.array(tree, space.dtype)
        return array[()] if isinstance(space, spaces.Discrete) else array
    # A part that holds no array, such as an empty Dict, is not in the tree.
    if isinstance(space, spaces.Dict):
        return {key: to_env(part, tree.get(str(key), {}), batched) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        numbered = enumerate(space.spaces)
        return tuple(to_env(part, tree.get(str(n), {}), batched) for n, part in numbered)
    assert isinstance(space, spaces.OneOf)
    if batched:
        return tuple(to_env(space, row_of(tree, lane)) for lane in range(len(tree[INDEX])))
    index = int(tree[INDEX])
    return np.int64(index), to_env(space.spaces[index], tree.get(str(index), {}))


def row_of(tree: Tree, row: int) -> Tree:
    """Returns one lane of nested [lanes, ...] arrays."""
    return map_tree(lambda column: column[row], tree)


def _has_length(value: Any, length: int) -> bool:
    return isinstance(value, tuple | list | np.ndarray) and len(value) == length
