"""A chunk, and the checks that it must pass whichever table it is for."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Self

import numpy as np

from millpond_core.arrays import BFLOAT16, DTYPE_NAMES, Array, as_words, to_numpy, to_tensor
from millpond_core.limits import Limits
from millpond_core.spec import RESERVED, Field, Spec, base_of, refuse
from millpond_core.tree import Path, Tree, dotted, flatten


@dataclass(frozen=True)
class Sparse:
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
    """T consecutive steps of B lanes. One that exists has passed every check here."""

    def __init__(
        self,
        columns: Mapping[Path, Array],
        sparse: Mapping[Path, Sparse],
        state: Mapping[Path, Array],
        version: int | None,
    ) -> None:
        self.columns, self.sparse, self.state = dict(columns), dict(sparse), dict(state)
        if version is not None and not (isinstance(version, Integral) and 0 <= version < 2**63):
            refuse(f"version must be a whole number from 0 up, not {version!r}")
        self.version = None if version is None else int(version)
        self.length, self.lanes = self._check_shapes()
        self.real = np.ones((self.length, self.lanes), bool)
        if ("skip",) in self.columns:
            self.real = ~self._convert("skip")
        self.steps = int(np.count_nonzero(self.real))
        for name in RESERVED:
            if (name,) in self.columns:
                self.columns[name,] = self._convert(name)
        self.ended: Array = (self["terminated"] | self["truncated"]) & self.real
        if "censored" in self:
            self._refuse_any(self["censored"] & ~self.ended, "censored", "set without truncated")
        self.spec = self._spec()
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

    def check_limits(self, limits: Limits) -> None:
        spec = self.spec
        size = self.length * sum(field.nbytes for field in spec.fields.values())
        size += sum(field.nbytes for field in spec.state.values())
        limits.check("max_fields", len(spec.fields) + len(spec.state), "chunk", refuse)
        limits.check("max_lanes", self.lanes, "chunk", refuse)
        limits.check("max_decoded_bytes", self.lanes * size, "chunk", refuse)

    def _check_shapes(self) -> tuple[int, int]:
        for name in ("terminated", "truncated"):
            if name not in self:
                refuse(f'field "{name}" is required, and missing from this chunk')
        if ("value" in self) != ("next_value" in self):
            missing = "next_value" if "value" in self else "value"
            refuse(f'field "{missing}" is missing: "value" and "next_value" go together')
        # The odd one out gets the blame, even when it is a reserved field.
        leading = Counter(array.shape[:2] for array in self.columns.values() if array.ndim >= 2)
        for path, array in self.columns.items():
            if array.ndim < 2 or 0 in array.shape[:2]:
                refuse(
                    f'field "{dotted(path)}" has shape {list(array.shape)}, '
                    "but needs [steps, lanes, ...] with at least one of each"
                )
        length, lanes = leading.most_common(1)[0][0]
        for path, array in self.columns.items():
            if array.shape[:2] != (length, lanes):
                refuse(
                    f'field "{dotted(path)}" has shape {list(array.shape)}, '
                    f"but the rest of this chunk has {length} steps of {lanes} lanes"
                )
            if path[0] in RESERVED and (len(path) > 1 or array.ndim > 2):
                refuse(f'field "{path[0]}" must be one number a step, of shape [{length}, {lanes}]')
        for path, array in self.state.items():
            if array.shape[:1] != (lanes,):
                refuse(
                    f'"{dotted(("state", *path))}" has shape {list(array.shape)}, '
                    f"but needs [{lanes}, ...], a row for each lane"
                )
        return length, lanes

    def _convert(self, name: str) -> Array:
        """A reserved field in its own dtype. Rows that are skipped may hold anything."""
        given, dtype = self[name], RESERVED[name]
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

    def _spec(self) -> Spec:
        fields = {
            path: Field(array.dtype, array.shape[2:])
            for path, array in self.columns.items()
            if path != ("skip",)
        }
        fields |= {p: Field(s.values.dtype, s.values.shape[1:]) for p, s in self.sparse.items()}
        return Spec(fields, {p: Field(a.dtype, a.shape[1:]) for p, a in self.state.items()})

    def _keep_pairs_sparse(self) -> None:
        pairs = self.spec.pairs()
        total = self.length * self.lanes
        for path, sparse in self.sparse.items():
            if path not in pairs:
                base = dotted(base_of(path) or ("X",))
                refuse(f'field "{dotted(path)}" cannot be sent sparsely against "{base}"')
            steps, last_row = sparse.steps, np.arange(total - self.lanes, total)
            in_range = np.array_equal(steps[-self.lanes :], last_row) and steps.min() >= 0
            if not in_range or (steps[1:] <= steps[:-1]).any():
                refuse(f'field "{dotted(path)}" must list rising steps that end in the last row')
        for path, base_path in pairs.items():
            if path not in self.sparse:
                self.sparse[path] = Sparse.between(self.columns[base_path], self.columns.pop(path))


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
