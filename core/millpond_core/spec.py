"""Field specs: the names, dtypes and shapes of one step."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
import torch

from millpond_core.arrays import DTYPE_NAMES, DTYPES
from millpond_core.errors import ChunkError, ConfigError, suggest
from millpond_core.tree import Path, Tree, dotted, flatten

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


def refuse(reason: str) -> NoReturn:
    raise ChunkError(f"{reason}; nothing was stored")


@dataclass(frozen=True, init=False)
class Field:
    """The dtype and shape of one step of a field: `Field("float32", (64,))`."""

    dtype: str
    shape: tuple[int, ...]

    def __init__(self, dtype: Any, shape: Iterable[int] = ()) -> None:
        if isinstance(dtype, str | torch.dtype):
            name = str(dtype).removeprefix("torch.")
        else:
            name = DTYPE_NAMES.get(dtype) or str(np.dtype(dtype))
        if name not in DTYPES:
            raise ConfigError(f'unknown dtype "{name}"{suggest(name, DTYPES)}')
        object.__setattr__(self, "dtype", name)
        object.__setattr__(self, "shape", tuple(map(int, shape)))

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def __str__(self) -> str:
        return self.dtype + (str(list(self.shape)) if self.shape else "")


@dataclass(frozen=True)
class Spec:
    """One step's fields, and one lane's recurrent state. `skip` is never part of it."""

    fields: dict[Path, Field]
    state: dict[Path, Field] = field(default_factory=dict)

    @classmethod
    def declare(cls, fields: Tree, state: Tree | None) -> Self:
        """From a user's nested mappings of `Field`."""
        spec = cls(flatten(fields), {} if state is None else flatten(state))
        for path, declared in (*spec.fields.items(), *spec.state.items()):
            if not isinstance(declared, Field):
                raise ConfigError(f'"{dotted(path)}" of the spec must be a millpond.Field')
        for name, dtype in RESERVED.items():
            if spec.fields.get((name,), Field(dtype)) != Field(dtype):
                raise ConfigError(f'reserved field "{name}" is {dtype}, not {spec.fields[name,]}')
        spec.fields.pop(("skip",), None)
        return spec

    def __contains__(self, name: str) -> bool:
        return (name,) in self.fields

    @cached_property
    def fingerprint(self) -> str:
        parts = [
            sorted((path, str(each)) for path, each in group.items())
            for group in (self.fields, self.state)
        ]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    @cached_property
    def step_bytes(self) -> int:
        return sum(each.nbytes for each in self.fields.values())

    def check(self, chunk: "Spec", table: str) -> None:
        """Refuses a chunk's spec that is not this one."""
        if chunk is not self and chunk != self:
            _compare("field", self.fields, chunk.fields, table)
            _compare("state", self.state, chunk.state, table)

    def select(self, names: Iterable[str] | None, table: str) -> list[Path]:
        """The fields that dotted names, or prefixes of them, stand for."""
        if names is None:
            return list(self.fields)
        by_prefix: dict[str, list[Path]] = {}
        for path in self.fields:
            for depth in range(len(path)):
                by_prefix.setdefault(dotted(path[: depth + 1]), []).append(path)
        chosen: dict[Path, None] = {}
        for name in names:
            if name not in by_prefix:
                raise ConfigError(
                    f'table "{table}" has no field "{name}"{suggest(name, by_prefix)}'
                )
            chosen.update(dict.fromkeys(by_prefix[name]))
        return list(chosen)

    @cached_property
    def pairs(self) -> dict[Path, Path]:
        """Each next_X that can be kept sparsely, with its X."""
        found = {
            path: base
            for path, like in self.fields.items()
            if (base := base_of(path)) and self.fields.get(base) == like and path != ("next_value",)
        }
        pairs: dict[Path, Path] = {}
        for path, base in sorted(found.items()):
            if base not in found and base not in pairs.values():
                pairs[path] = base
        return pairs


def base_of(path: Path) -> Path | None:
    """X for a path next_X: ("next_obs", "lidar") follows ("obs", "lidar")."""
    for depth, key in enumerate(path):
        if key.startswith("next_"):
            return (*path[:depth], key.removeprefix("next_"), *path[depth + 1 :])
    return None


def _compare(
    noun: str, ours: Mapping[Path, Field], theirs: Mapping[Path, Field], table: str
) -> None:
    def label(path: Path) -> str:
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
