"""A chunk, and the checks that it must pass whichever table it is for."""

import copy
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from millpond_core.data.arrays import (
    BFLOAT16,
    DTYPE_NAMES,
    DTYPES,
    Array,
    constant,
    frozen,
    widen_bfloat16,
)
from millpond_core.data.compression import Packed, is_packed, pack, probe
from millpond_core.data.placed import (
    Placed,
    beside,
    fetched,
    is_on_gpu,
    picked,
    rows_differ,
    to_placed,
)
from millpond_core.data.priorities import checked_first_priorities
from millpond_core.data.spec import MAY_BE_VECTORS, RESERVED, Field, Spec, base_of, refuse
from millpond_core.data.tree import KeyPath, Tree, dotted, flatten
from millpond_core.errors import check_name
from millpond_core.system.limits import Limits

GAME_CONTINUES = "game_continues"
"""Where this field is true, an episode's end is only a lost life, and its game's return goes on."""

UNSCALED_REWARD = "reward_before_scaling"
"""With `policy.normalize_reward`, this field lets a learner scale old and new steps alike."""

_READ_ON_THE_HOST: set[KeyPath] = {(name,) for name in (*RESERVED, GAME_CONTINUES, "raw_reward")}
_RESERVED_DTYPES = [((name,), DTYPES[dtype]) for name, dtype in RESERVED.items()]

# The key path, dtype and shape of each array: all that decides whether arrays fit together.
_Outline: TypeAlias = tuple[tuple[KeyPath, Any, tuple[int, ...]], ...]


class Sparse(NamedTuple):
    """A field next_X, kept only for the steps where it differs from the following step's X.

    Attributes:
        steps: Those steps, as rising int64 numbers t * B + b. The whole last row is among them.
        values: The next_X of each of those steps.
    """

    steps: Array
    values: Placed

    @classmethod
    def between(cls, base: Placed, following: Placed) -> Self:
        """Compares X (`base`) with next_X (`following`) bit for bit. Both are [T, B, ...]."""
        length, lanes, *shape = base.shape
        base = base.reshape(length * lanes, *shape)
        following = following.reshape(base.shape)
        if length == 1:
            steps = np.arange(lanes)
        else:
            differs = np.ones(length * lanes, bool)
            differs[:-lanes] = rows_differ(following[:-lanes], base[lanes:])
            steps = np.flatnonzero(differs)
        return cls(steps, picked(following, steps))


class Chunk:
    """T consecutive steps of B lanes. A chunk that exists has passed every check here.

    Tensors on a GPU stay there, except for the priorities and the fields that a server reads. A
    next_X goes where its X is.

    Args:
        columns: Each field as [T, B, ...], or if it is compressed as [T, B] blocks.
        sparse: The next_X fields that are sparse already. Those in `columns` are made so.
        state: The recurrent state from before the first step, [B, ...].
        version: The version of the policy that acted, if it is known.
        packed: What one block holds, for each field that is compressed.
        priority: The first priority of the window that starts at each step, [T, B], if any is
            given.
        may_have_gaps: Whether a step's priority may be `NOT_GIVEN`.

    Attributes:
        real: [T, B], false on the rows that `skip` marks as no transition.
        ended: [T, B], true on the real steps that end an episode.
        steps: The number of real steps.
        skips: Whether any row is skipped.
        packed: The key paths of the columns that are compressed.
        is_on_host: Whether it holds nothing but NumPy arrays.
        first_versions: None, or [B]: the versions that chose the actions of the first row.

    Raises:
        ChunkError: The arrays do not fit together, or a reserved field has a wrong value.
    """

    first_versions: Array | None = None

    def __init__(
        self,
        columns: Mapping[KeyPath, Placed],
        sparse: Mapping[KeyPath, Sparse],
        state: Mapping[KeyPath, Placed],
        version: int | None,
        packed: Mapping[KeyPath, Field] | None = None,
        priority: Any = None,
        may_have_gaps: bool = True,
    ) -> None:
        self.columns = dict(columns)
        self.sparse = dict(sparse)
        self.state = dict(state)
        self.packed = [path for path in packed if path in columns] if packed else []
        self.is_on_host = _are_arrays(*columns.values(), *state.values(), *chain(*sparse.values()))
        if not self.is_on_host:
            priority = self._settle_tensors(priority, packed or ())
        is_whole = version is None or isinstance(version, int | Integral)
        if not (is_whole and 0 <= (version or 0) < 2**63):
            refuse(f"version must be a whole number from 0 up, not {version!r}")
        self.version = None if version is None else int(version)
        self.length, self.lanes, self.spec = _measure(
            _outline(self.columns, packed),
            _outline({path: each.values for path, each in self.sparse.items()}, packed)
            if sparse
            else (),
            _outline(self.state, None) if state else (),
        )
        self.real = constant((self.length, self.lanes), True, "bool")
        self.steps = self.real.size
        if (skip := self.columns.get(("skip",))) is not None:
            skip = skip if _is_sound(skip, DTYPES["bool"]) else self._convert("skip")
            self.real = frozen(~skip)
            self.steps = int(np.count_nonzero(self.real))
        self.skips = self.steps < self.real.size
        for path, dtype in _RESERVED_DTYPES:
            if (given := self.columns.get(path)) is None:
                continue
            if packed and path in packed and packed[path].dtype != dtype.name:
                refuse(f'field "{path[0]}" must be {dtype} if it is compressed')
            if not _is_sound(given, dtype):
                self.columns[path] = self._convert(path[0])
        ended = self.columns["terminated",] | self.columns["truncated",]
        self.ended = frozen(ended & self.real if self.skips else ended)
        if ("censored",) in self.columns:
            self._refuse_any(self["censored"] & ~self.ended, "censored", "set without truncated")
        if self.sparse or self.spec.pairs:
            self._keep_pairs_sparse()
        self.priority = None
        if priority is not None:
            self.priority = checked_first_priorities(priority, self.real, may_have_gaps)

    @classmethod
    def of(
        cls,
        columns: Tree,
        state: Tree | None = None,
        version: int | None = None,
        priority: Any = None,
    ) -> Self:
        """Makes a chunk from a user's nested arrays or tensors, whose memory it may share."""
        fields = fields_of(columns)
        states = {} if state is None else leaves(state, "state")
        return cls(fields, {}, states, version, priority=priority, may_have_gaps=False)

    def set_first_versions(self, versions: Sequence[int]) -> None:
        """Notes that the first row's actions were chosen under earlier versions than `version`."""
        if len(versions) != self.lanes or max(versions) > (self.version or -1):
            refuse("first_versions needs a version for each lane, and none above the chunk's")
        self.first_versions = np.array(versions, np.int64)

    def on_host(self) -> Self:
        """Returns the same steps as NumPy arrays, which takes one download if any are on a GPU."""
        if self.is_on_host:
            return self
        other = copy.copy(self)
        values = {path: each.values for path, each in self.sparse.items()}
        other.columns, values, other.state = _fetched_together(self.columns, values, self.state)
        other.sparse = {path: Sparse(self.sparse[path].steps, values[path]) for path in values}
        other.is_on_host = True
        return other

    def __getitem__(self, name: str) -> Array:
        column: Array = self.columns[name,]
        return column

    def __contains__(self, name: str) -> bool:
        return (name,) in self.columns

    def rows(self, path: KeyPath) -> Placed:
        """Returns a column's real steps as [steps, ...], in the order of t * B + b."""
        column = self.columns[path]
        if self.skips:
            return picked(column, *self.real.nonzero())
        return column.reshape(self.steps, *column.shape[2:])

    def places(self, steps: Array) -> Array:
        """Returns where real steps, given as t * B + b, stand among those that `rows` returns."""
        return np.cumsum(self.real.ravel())[steps] - 1 if self.skips else steps

    def check_limits(self, limits: Limits) -> None:
        """Refuses a chunk that is larger than a server with these limits takes."""
        spec = self.spec
        lane_bytes = self.length * spec.step_bytes + spec.state_bytes
        limits.check("max_fields", len(spec.fields) + len(spec.state), "chunk", refuse)
        limits.check("max_lanes", self.lanes, "chunk", refuse)
        limits.check("max_decoded_bytes", self.lanes * lane_bytes, "chunk", refuse)

    def probe(self, path: KeyPath) -> float:
        """Estimates a field's compression ratio."""
        return probe(fetched({path: self.columns[path]})[path], self.spec.fields[path])

    def packed_as(self, paths: Collection[KeyPath]) -> Self:
        """Returns the same steps, with exactly these fields compressed, which the host does."""
        if not (paths or self.packed):
            return self
        changed = [path for path in self.columns if (path in self.packed) != (path in paths)]
        if not changed:
            return self
        if paths and not self.is_on_host:
            return self.on_host().packed_as(paths)

        def toggled(path: KeyPath, steps: Array) -> Array:
            field = self.spec.fields[path]
            return Packed(steps, field).unpacked() if is_packed(steps) else pack(steps, field)

        other = copy.copy(self)
        other.packed = [path for path in self.columns if path in paths]
        other.columns = self.columns | {path: toggled(path, self.columns[path]) for path in changed}
        other.sparse = self.sparse | {
            path: Sparse(steps, toggled(path, values))
            for path, (steps, values) in self.sparse.items()
            if self.spec.pairs[path] in changed
        }
        return other

    def _settle_tensors(self, priority: Any, packed: Collection[KeyPath]) -> Any:
        """Fetches what the host reads in one download, and returns the priorities from it."""
        columns = {path: _checked(each, "field", path) for path, each in self.columns.items()}
        values = {path: _checked(each.values, "field", path) for path, each in self.sparse.items()}
        listed = {path: _checked(each.steps, "field", path) for path, each in self.sparse.items()}
        self.state = {path: _checked(each, "state", path) for path, each in self.state.items()}
        for path, each in (columns | values).items():
            if path in packed and not is_packed(each):
                refuse(f'field "{dotted(path)}" is a tensor, so it cannot be compressed')
        read = {path: each for path, each in columns.items() if path in _READ_ON_THE_HOST}
        given: dict[KeyPath, Placed] = {}
        with suppress(TypeError, ValueError, RuntimeError):  # Its own check will say what is wrong.
            given = {} if priority is None else {(): to_placed(priority)}
        read, listed, given = _fetched_together(read, listed, given)
        self.columns = columns | read
        self.sparse = {path: Sparse(listed[path], values[path]) for path in values}
        self.is_on_host = _are_arrays(
            *self.columns.values(), *values.values(), *self.state.values()
        )
        return given.get((), priority)

    def _convert(self, name: str) -> Array:
        """Returns a reserved field in its own dtype. Rows that are skipped may hold anything."""
        given, dtype = self[name], RESERVED[name]
        if is_packed(given):  # Only a long vector is ever compressed.
            return self._checked_blocks(name)
        if given.dtype == BFLOAT16:
            given = widen_bfloat16(given)
        if given.dtype.kind == "c":
            refuse(f'field "{name}" must be {dtype}, not {given.dtype}')
        if given.dtype.kind == "b":
            given = given.view(np.uint8)  # A bool off the wire can hold any byte.
        with np.errstate(over="ignore", invalid="ignore"):
            converted = given.astype(dtype)
        if dtype == "float32" and _is_sound(converted, converted.dtype):
            return converted
        if dtype == "float32":
            converted[~np.isfinite(converted) & _spread(self._never_used(name), converted)] = 0
            self._refuse_any(~np.isfinite(converted), name, "not a finite float32", given)
        elif dtype == "bool":
            self._refuse_any(converted != given, name, "not 0 or 1", given)
        else:
            wrong = (converted != given) | (converted < 1)
            self._refuse_any(wrong, name, "not a whole number from 1 up", given)
        return converted

    def _checked_blocks(self, name: str) -> Array:
        """Returns a compressed float field as it is, once its numbers have proved finite."""
        steps = Packed(self[name], self.spec.fields[name,]).unpacked()
        self._refuse_any(~np.isfinite(steps), name, "not a finite float32", steps)
        return self[name]

    def _never_used(self, name: str) -> Array:
        """Returns the steps on which no return or advantage depends on this float field."""
        unused = self["censored"] if "censored" in self else np.zeros_like(self.real)
        return unused | self["terminated"] if name == "next_value" else unused

    def _refuse_any(self, wrong: Array, name: str, fault: str, given: Array | None = None) -> None:
        if wrong.any() and (wrong := wrong & _spread(self.real, wrong)).any():
            place = tuple(np.argwhere(wrong)[0])
            value = "" if given is None else f"{given[place]}, "
            refuse(f'field "{name}" at step {place[0]} of lane {place[1]} is {value}{fault}')

    def _keep_pairs_sparse(self) -> None:
        """Checks the next_X fields that came sparse, and makes the others sparse."""
        pairs = self.spec.pairs
        total = self.length * self.lanes
        for path, sparse in self.sparse.items():
            if path not in pairs:
                name = dotted(base_of(path) or ("X",))
                refuse(f'field "{dotted(path)}" cannot be sent sparsely against "{name}"')
            steps = sparse.steps
            if steps.dtype != np.int64 or steps.shape != sparse.values.shape[:1]:
                refuse(f'field "{dotted(path)}" must list one int64 step for each of its values')
            last_row = np.arange(total - self.lanes, total)
            in_range = np.array_equal(steps[-self.lanes :], last_row) and steps.min() >= 0
            if not in_range or (steps[1:] <= steps[:-1]).any():
                refuse(f'field "{dotted(path)}" must list rising steps that end in the last row')
        for path, base_path in pairs.items():
            base = self.columns[base_path]
            if path not in self.sparse and not (is_packed(base) or is_packed(self.columns[path])):
                self.sparse[path] = Sparse.between(base, beside(self.columns.pop(path), base))
            if path not in self.sparse or is_packed(self.sparse[path].values) != is_packed(base):
                refuse(f'field "{dotted(path)}" must be sparse, and compressed as its X is')
            if not self.is_on_host:
                steps, values = self.sparse[path]
                self.sparse[path] = Sparse(steps, beside(values, base))


def _are_arrays(*values: Any) -> bool:
    return {*map(type, values)} <= {np.ndarray}


def _fetched_together(*groups: Mapping[KeyPath, Placed]) -> list[dict[KeyPath, Placed]]:
    arrays = fetched({(n, path): group[path] for n, group in enumerate(groups) for path in group})
    return [{path: arrays[n, path] for path in group} for n, group in enumerate(groups)]


def _spread(flags: Array, like: Array) -> Array:
    """Gives [T, B] flags the axes that they need to go with a [T, B, ...] array."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - 2))


def _is_sound(given: Array, dtype: np.dtype[Any]) -> bool:
    """Says whether a reserved field, which is to be stored in `dtype`, surely passes as it is.

    The field is read as bytes, because NumPy would let go of the GIL, and getting that back costs
    more than the check. A field that fails here gets the plain check, so a false alarm is harmless.
    """
    if given.dtype != dtype:
        return False
    if dtype.kind == "f":
        # The top byte of a float32 is its sign and all but the last bit of its exponent.
        tops = given.tobytes()[3::4]
        return 0x7F not in tops and 0xFF not in tops
    if dtype.kind == "b":
        return not given.tobytes().translate(None, b"\0\1")
    return bool(given.min() >= 1)


def _outline(arrays: Mapping[KeyPath, Array], packed: Mapping[KeyPath, Field] | None) -> _Outline:
    if not packed:
        return tuple([(path, array.dtype, array.shape) for path, array in arrays.items()])
    return tuple(
        (path, DTYPES[packed[path].dtype], array.shape + packed[path].shape)
        if path in packed
        else (path, array.dtype, array.shape)
        for path, array in arrays.items()
    )


@lru_cache(256)
def _measure(columns: _Outline, sparse: _Outline, state: _Outline) -> tuple[int, int, Spec]:
    """Returns a chunk's length, lanes and spec, or refuses shapes that do not fit together."""
    for path, _, _ in (*columns, *state):
        check_name("field", dotted(path), refuse)
    shapes = {path: shape for path, _, shape in columns}
    for name in ("terminated", "truncated"):
        if (name,) not in shapes:
            refuse(f'field "{name}" is required, and missing from this chunk')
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
        is_refused_vector = len(shape) > 2 and path[0] not in MAY_BE_VECTORS
        if path[0] in RESERVED and (len(path) > 1 or is_refused_vector):
            refuse(f'field "{path[0]}" must be one number a step, of shape [{length}, {lanes}]')
    for path, _, shape in state:
        if shape[:1] != (lanes,):
            refuse(
                f'"{dotted(("state", *path))}" has shape {list(shape)}, '
                f"but needs [{lanes}, ...], a row for each lane. Give several arrays as a mapping"
            )
    fields = {
        path: Field(RESERVED.get(path[0], dtype), shape[2:])
        for path, dtype, shape in columns
        if path != ("skip",)
    }
    fields |= {path: Field(dtype, shape[1:]) for path, dtype, shape in sparse}
    return length, lanes, Spec(fields, {path: Field(d, shape[1:]) for path, d, shape in state})


def fields_of(columns: Tree, new_axes: tuple[None, ...] = ()) -> dict[KeyPath, Placed]:
    """Does what `leaves` does, for a chunk's fields."""
    if not isinstance(columns, dict | Mapping):
        refuse(f"a chunk is a mapping of field names to arrays, not {type(columns).__name__}")
    return leaves(columns, "field", new_axes)


def leaves(tree: Tree, noun: str, new_axes: tuple[None, ...] = ()) -> dict[KeyPath, Placed]:
    """Flattens a user's tree into arrays and tensors on a GPU, and refuses what cannot travel.

    Each array gets a leading axis for each None in `new_axes`.
    """
    arrays = {}
    for path, leaf in flatten(tree, refuse=refuse).items():
        for key in path:
            if not isinstance(key, str):
                refuse(f'{noun} "{dotted(path)}" has a name that is not a string')
        is_plain = type(leaf) is np.ndarray and leaf.dtype in DTYPE_NAMES
        array = leaf if is_plain else _checked(leaf, noun, path)
        if not (is_plain or is_on_gpu(array) or array.dtype in DTYPE_NAMES):
            refuse(f'{noun} "{dotted(path)}" has dtype {array.dtype}, which is no number')
        arrays[path] = array[new_axes] if new_axes else array
    return arrays


def _checked(leaf: Any, noun: str, path: KeyPath) -> Placed:
    try:
        return to_placed(leaf)
    except (TypeError, ValueError, RuntimeError) as error:
        refuse(f'{noun} "{dotted(path)}" is not an array ({error})')
