"""A chunk, and the checks that it must pass whichever table it is for."""

import copy
from collections import Counter
from collections.abc import Collection, Mapping
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from millpond_core.arrays import (
    BFLOAT16,
    DTYPE_NAMES,
    DTYPES,
    Array,
    as_words,
    constant,
    frozen,
    to_numpy,
    to_tensor,
)
from millpond_core.compression import Packed, is_packed, pack, probe
from millpond_core.limits import Limits
from millpond_core.spec import RESERVED, Field, Spec, base_of, refuse
from millpond_core.tree import Path, Tree, dotted, flatten

_Outline: TypeAlias = tuple[tuple[Path, Any, tuple[int, ...]], ...]  # paths, dtypes and shapes


class Sparse(NamedTuple):
    """A field next_X, kept only for the steps where it differs from the following step's X."""

    steps: Array  # rising int64 numbers t * B + b, the whole last row among them
    values: Array

    @classmethod
    def between(cls, base: Array, following: Array) -> Self:
        length, lanes, *shape = base.shape
        base = base.reshape(length * lanes, *shape)
        following = following.reshape(base.shape)
        differs = np.ones(length * lanes, bool)
        if length > 1:
            differs[:-lanes] = (as_words(following[:-lanes]) != as_words(base[lanes:])).any(axis=1)
        steps = np.flatnonzero(differs)
        return cls(steps, following[steps])


class Chunk:
    """T consecutive steps of B lanes. One that exists has passed every check here.

    A column, with the values of its next_X, may be compressed; `packed` then says what it holds.
    """

    def __init__(
        self,
        columns: Mapping[Path, Array],
        sparse: Mapping[Path, Sparse],
        state: Mapping[Path, Array],
        version: int | None,
        packed: Mapping[Path, Field] | None = None,
    ) -> None:
        self.columns, self.sparse, self.state = dict(columns), dict(sparse), dict(state)
        if version is not None and not (isinstance(version, Integral) and 0 <= version < 2**63):
            refuse(f"version must be a whole number from 0 up, not {version!r}")
        self.version = None if version is None else int(version)
        self.length, self.lanes, self.spec = _measure(
            _outline(self.columns, packed or {}),
            _outline({path: each.values for path, each in sparse.items()}, packed or {}),
            _outline(self.state, {}),
        )
        self.real = constant((self.length, self.lanes), True, "bool")
        self.steps = self.real.size
        if ("skip",) in self.columns:
            self.real = frozen(~self._convert("skip"))
            self.steps = int(np.count_nonzero(self.real))
        for name in RESERVED:
            if (name,) in self.columns:
                self.columns[name,] = self._convert(name)
        ended = self["terminated"] | self["truncated"]
        self.ended = frozen(ended & self.real if self.skips else ended)
        if "censored" in self:
            self._refuse_any(self["censored"] & ~self.ended, "censored", "set without truncated")
        self._keep_pairs_sparse()

    @classmethod
    def of(cls, columns: Tree, state: Tree | None = None, version: int | None = None) -> Self:
        """From a user's nested arrays or tensors, whose memory it may share."""
        if not isinstance(columns, Mapping):
            refuse(f"a chunk is a mapping of field names to arrays, not {type(columns).__name__}")
        return cls(leaves(columns), {}, {} if state is None else leaves(state, "state"), version)

    def __getitem__(self, name: str) -> Array:
        return self.columns[name,]

    def __contains__(self, name: str) -> bool:
        return (name,) in self.columns

    @property
    def skips(self) -> bool:
        return self.steps < self.real.size

    def rows(self, path: Path) -> Array:
        """A column's real steps, in the order of t * B + b."""
        column = self.columns[path]
        if self.skips:
            return np.asarray(column[self.real])
        return column.reshape(self.steps, *column.shape[2:])

    def check_limits(self, limits: Limits) -> None:
        spec = self.spec
        size = self.length * spec.step_bytes
        size += sum(field.nbytes for field in spec.state.values())
        limits.check("max_fields", len(spec.fields) + len(spec.state), "chunk", refuse)
        limits.check("max_lanes", self.lanes, "chunk", refuse)
        limits.check("max_decoded_bytes", self.lanes * size, "chunk", refuse)

    def probe(self, path: Path) -> float:
        return probe(self.columns[path], self.spec.fields[path])

    def packed_as(self, paths: Collection[Path]) -> Self:
        """The same steps, with just these fields compressed."""
        changed = [p for p, column in self.columns.items() if is_packed(column) != (p in paths)]
        if not changed:
            return self

        def turned(path: Path, steps: Array) -> Array:
            field = self.spec.fields[path]
            return Packed(steps, field).unpacked() if is_packed(steps) else pack(steps, field)

        other = copy.copy(self)
        other.columns = self.columns | {path: turned(path, self.columns[path]) for path in changed}
        other.sparse = self.sparse | {
            path: Sparse(steps, turned(path, values))
            for path, (steps, values) in self.sparse.items()
            if self.spec.pairs[path] in changed
        }
        return other

    def _convert(self, name: str) -> Array:
        """A reserved field in its own dtype. Rows that are skipped may hold anything."""
        given, dtype = self[name], RESERVED[name]
        if given.dtype == DTYPES[dtype] and _is_sound(given):
            return given
        if given.dtype == BFLOAT16:
            given = to_tensor(given.copy()).float().numpy()
        if given.dtype.kind == "c":
            refuse(f'field "{name}" must be {dtype}, not {given.dtype}')
        if given.dtype.kind == "b":
            given = given.view(np.uint8)  # the wire can hold any byte in a bool
        with np.errstate(over="ignore", invalid="ignore"):
            converted = given.astype(dtype)
        if dtype == "float32":
            self._refuse_any(~np.isfinite(converted), name, "not a finite float32", given)
        elif dtype == "bool":
            self._refuse_any(converted != given, name, "not 0 or 1", given)
        else:
            wrong = (converted != given) | (converted < 1)
            self._refuse_any(wrong, name, "not a whole number from 1 up", given)
        return converted

    def _refuse_any(self, wrong: Array, name: str, fault: str, given: Array | None = None) -> None:
        if wrong.any() and (wrong := wrong & self.real).any():
            step, lane = np.argwhere(wrong)[0]
            value = "" if given is None else f"{given[step, lane]}, "
            refuse(f'field "{name}" at step {step} of lane {lane} is {value}{fault}')

    def _keep_pairs_sparse(self) -> None:
        pairs = self.spec.pairs
        total = self.length * self.lanes
        for path, sparse in self.sparse.items():
            if path not in pairs:
                name = dotted(base_of(path) or ("X",))
                refuse(f'field "{dotted(path)}" cannot be sent sparsely against "{name}"')
            steps, last_row = sparse.steps, np.arange(total - self.lanes, total)
            in_range = np.array_equal(steps[-self.lanes :], last_row) and steps.min() >= 0
            if not in_range or (steps[1:] <= steps[:-1]).any():
                refuse(f'field "{dotted(path)}" must list rising steps that end in the last row')
        for path, base_path in pairs.items():
            base = self.columns[base_path]
            if path not in self.sparse and not (is_packed(base) or is_packed(self.columns[path])):
                self.sparse[path] = Sparse.between(base, self.columns.pop(path))
            if path not in self.sparse or is_packed(self.sparse[path].values) != is_packed(base):
                refuse(f'field "{dotted(path)}" must be sparse, and compressed as its X is')


def _is_sound(given: Array) -> bool:
    """Whether a reserved field that has its own dtype surely passes as it is.

    It is read as bytes, since NumPy would let go of the GIL, which costs more than the check.
    """
    if given.dtype.kind == "f":
        tops = given.tobytes()[3::4]  # the sign, and all but the last bit of the exponent
        return 0x7F not in tops and 0xFF not in tops
    if given.dtype.kind == "b":
        return not given.tobytes().translate(None, b"\0\1")
    return bool(given.min() >= 1)


def _outline(arrays: Mapping[Path, Array], packed: Mapping[Path, Field]) -> _Outline:
    return tuple(
        (path, DTYPES[packed[path].dtype], array.shape + packed[path].shape)
        if path in packed
        else (path, array.dtype, array.shape)
        for path, array in arrays.items()
    )


@lru_cache(256)
def _measure(columns: _Outline, sparse: _Outline, state: _Outline) -> tuple[int, int, Spec]:
    """The length, lanes and spec of a chunk whose shapes fit together."""
    shapes = {path: shape for path, _, shape in columns}
    for name in ("terminated", "truncated"):
        if (name,) not in shapes:
            refuse(f'field "{name}" is required, and missing from this chunk')
    if (("value",) in shapes) != (("next_value",) in shapes):
        missing = "next_value" if ("value",) in shapes else "value"
        refuse(f'field "{missing}" is missing: "value" and "next_value" go together')
    for path, shape in shapes.items():
        if len(shape) < 2 or 0 in shape[:2]:
            refuse(
                f'field "{dotted(path)}" has shape {list(shape)}, '
                "but needs [steps, lanes, ...] with at least one of each"
            )
    # The odd one out gets the blame, even when it is a reserved field.
    length, lanes = Counter(shape[:2] for shape in shapes.values()).most_common(1)[0][0]
    for path, shape in shapes.items():
        if shape[:2] != (length, lanes):
            refuse(
                f'field "{dotted(path)}" has shape {list(shape)}, '
                f"but the rest of this chunk has {length} steps of {lanes} lanes"
            )
        if path[0] in RESERVED and (len(path) > 1 or len(shape) > 2):
            refuse(f'field "{path[0]}" must be one number a step, of shape [{length}, {lanes}]')
    for path, _, shape in state:
        if shape[:1] != (lanes,):
            refuse(
                f'"{dotted(("state", *path))}" has shape {list(shape)}, '
                f"but needs [{lanes}, ...], a row for each lane"
            )
    fields = {
        path: Field(RESERVED.get(path[0], dtype), shape[2:])
        for path, dtype, shape in columns
        if path != ("skip",)
    }
    fields |= {path: Field(dtype, shape[1:]) for path, dtype, shape in sparse}
    return length, lanes, Spec(fields, {path: Field(d, shape[1:]) for path, d, shape in state})


def leaves(tree: Tree, noun: str = "field") -> dict[Path, Array]:
    """A user's tree as arrays of dtypes that can travel."""
    arrays = {}
    for path, leaf in flatten(tree).items():
        if not all(isinstance(key, str) for key in path):
            refuse(f'{noun} "{dotted(path)}" has a name that is not a string')
        try:
            arrays[path] = to_numpy(leaf)
        except (TypeError, ValueError, RuntimeError) as error:
            refuse(f'{noun} "{dotted(path)}" is not an array ({error})')
        if arrays[path].dtype not in DTYPE_NAMES:
            refuse(f'{noun} "{dotted(path)}" has dtype {arrays[path].dtype}, which is no number')
    return arrays
