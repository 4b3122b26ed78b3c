"""Field specs: the names, dtypes and shapes of one step."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np

from millpond_core.data.arrays import DTYPE_NAMES, DTYPES
from millpond_core.data.tree import KeyPath, Tree, dotted, flatten
from millpond_core.errors import ChunkError, ConfigError, check_name, suggest

RESERVED = {
    "terminated": "bool",
    "truncated": "bool",
    "censored": "bool",
    "skip": "bool",
    "reward": "float32",
    "value": "float32",
    "next_value": "float32",
    "ticks": "int32",
}
"""The fields that mean something to a table, with the dtypes that they are stored in."""

MAY_BE_VECTORS = ("reward", "value", "next_value")
"""Every other reserved field is one number a step. So are these, where advantages are computed."""


def refuse(reason: str) -> NoReturn:
    """Raises the error for a chunk that cannot be stored."""
    raise ChunkError(f"{reason}; nothing was stored")


@dataclass(frozen=True, init=False)
class Field:
    """The dtype and shape of one step of a field, as in `Field("float32", (64,))`.

    Args:
        dtype: A NumPy or torch dtype, or its name.
        shape: The shape of one step, without the axes of time and lanes.

    Raises:
        ConfigError: The dtype is not a bool, an integer, a float or a complex number, or the
            shape is not a sequence of sizes.
    """

    dtype: str
    shape: tuple[int, ...]

    def __init__(self, dtype: Any, shape: Iterable[int] = ()) -> None:
        if isinstance(dtype, str) or type(dtype).__module__ == "torch":
            name = str(dtype).removeprefix("torch.")
        else:
            name = DTYPE_NAMES.get(dtype) or str(np.dtype(dtype))
        if name not in DTYPES:
            raise ConfigError(f'unknown dtype "{name}"{suggest(name, DTYPES)}')
        sizes = tuple(shape) if isinstance(shape, Iterable) else None
        if sizes is None or not all(map(_is_a_size, sizes)):
            raise ConfigError(
                f"a field's shape is a sequence of whole numbers from 0 up, not {shape!r}: "
                "pad a field whose length varies to its longest"
            )
        object.__setattr__(self, "dtype", name)
        object.__setattr__(self, "shape", tuple(map(int, sizes)))

    @cached_property
    def nbytes(self) -> int:
        """The size of one step, in bytes."""
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def __str__(self) -> str:
        return self.dtype + (str(list(self.shape)) if self.shape else "")


@dataclass(frozen=True)
class Spec:
    """One step's fields, and one lane's recurrent state. `skip` is never part of it."""

    fields: dict[KeyPath, Field]
    state: dict[KeyPath, Field] = field(default_factory=dict)

    @classmethod
    def declare(cls, fields: Tree, state: Tree | None) -> Self:
        """Makes a spec from a user's nested mappings of `Field`."""
        spec = cls(flatten(fields), {} if state is None else flatten(state))
        for path, declared in (*spec.fields.items(), *spec.state.items()):
            check_name("field", dotted(path))
            if not isinstance(declared, Field):
                raise ConfigError(f'"{dotted(path)}" of the spec must be a millpond.Field')
        for name, dtype in RESERVED.items():
            given = spec.fields.get((name,), Field(dtype))
            if given != Field(dtype, given.shape if name in MAY_BE_VECTORS else ()):
                raise ConfigError(f'reserved field "{name}" is {dtype}, not {given}')
        spec.fields.pop(("skip",), None)
        return spec

    def __contains__(self, name: str) -> bool:
        return (name,) in self.fields

    @cached_property
    def fingerprint(self) -> str:
        """A short hash that ignores the order of the fields, and nothing else."""
        parts = [
            sorted((path, str(each)) for path, each in group.items())
            for group in (self.fields, self.state)
        ]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    @cached_property
    def step_bytes(self) -> int:
        return sum(each.nbytes for each in self.fields.values())

    @cached_property
    def state_bytes(self) -> int:
        """The size of one lane's recurrent state."""
        return sum(each.nbytes for each in self.state.values())

    def bytes_of(self, paths: Sequence[KeyPath]) -> int:
        """Returns the size of one step of the fields that `select` gave."""
        if len(paths) == len(self.fields):
            return self.step_bytes
        return sum(self.fields[path].nbytes for path in paths)

    def check(self, chunk: "Spec", table: str) -> None:
        """Refuses a chunk's spec that is not this one."""
        if chunk is not self and chunk.fingerprint != self.fingerprint:
            _compare("field", self.fields, chunk.fields, table)
            _compare("state", self.state, chunk.state, table)

    def select(self, names: Iterable[str] | None, table: str) -> list[KeyPath]:
        """Returns the fields that dotted names or their prefixes stand for. None stands for all."""
        if names is None:
            return list(self.fields)
        by_prefix: dict[str, list[KeyPath]] = {}
        for path in self.fields:
            for depth in range(len(path)):
                by_prefix.setdefault(dotted(path[: depth + 1]), []).append(path)
        chosen: dict[KeyPath, None] = {}
        for name in names:
            if name not in by_prefix:
                raise ConfigError(
                    f'table "{table}" has no field "{name}"{suggest(name, by_prefix)}'
                )
            chosen.update(dict.fromkeys(by_prefix[name]))
        return list(chosen)

    @cached_property
    def pairs(self) -> dict[KeyPath, KeyPath]:
        """Each field next_X that is kept sparsely, with its X.

        The two must have one dtype and shape, and no field is in two pairs.
        """
        found = {
            path: base
            for path, like in self.fields.items()
            if (base := base_of(path)) and self.fields.get(base) == like and path != ("next_value",)
        }
        pairs: dict[KeyPath, KeyPath] = {}
        for path, base in sorted(found.items()):
            if base not in found and base not in pairs.values():
                pairs[path] = base
        return pairs


def base_of(path: KeyPath) -> KeyPath | None:
    """Returns the X of a field next_X: ("obs", "lidar") for ("next_obs", "lidar")."""
    for depth, key in enumerate(path):
        if key.startswith("next_"):
            return (*path[:depth], key.removeprefix("next_"), *path[depth + 1 :])
    return None


def _is_a_size(size: Any) -> bool:
    try:
        return bool(size >= 0 and size == int(size))
    except (TypeError, ValueError, OverflowError):
        return False


def _compare(
    noun: str, ours: Mapping[KeyPath, Field], theirs: Mapping[KeyPath, Field], table: str
) -> None:
    def label(path: KeyPath) -> str:
        return f'{noun} "{dotted(path)}"' if path else f"the {noun}"

    extra = [label(path) for path in theirs if path not in ours]
    for path, expected in ours.items():
        if path not in theirs:
            instead = f" (it has {', '.join(extra)}, which the table lacks)" if extra else ""
            refuse(f'{label(path)} of table "{table}" is missing from this chunk{instead}')
        if theirs[path] != expected:
            refuse(
                f'{label(path)} of table "{table}" is {expected}, but this chunk has {theirs[path]}'
            )
    if extra:
        refuse(f'this chunk has {", ".join(extra)}, which table "{table}" lacks')
