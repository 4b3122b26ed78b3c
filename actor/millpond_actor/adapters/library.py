"""A simulator in a shared library, behind include/millpond.h, as a lane.

ctypes releases the GIL for each call, so threads can step such lanes in parallel.
"""

import ctypes
import functools
import json
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from millpond_actor.vectors.lanes import ABILITIES, SNAPSHOT_ABILITIES, LaneDescription
from millpond_actor.vectors.shared_arrays import SharedArrays
from millpond_core.data.arrays import Array
from millpond_core.data.tree import KeyPath, dotted, flatten, nest
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.spaces.entries import without
from millpond_core.policies.spaces.supported import KIND, Branching, Spaces

ABI = 1
HEADER = Path(__file__).parent.parent / "include/millpond.h"

# What follows mirrors the header: its enum of dtypes, its structs and its functions.
_DTYPES = (np.float32, np.float64, np.int32, np.int64, np.uint8)


class _Array(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("dtype", c_int32), ("shape", c_int32 * 4))


class _Kind(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("choices", c_int32), ("coordinates", c_int32))


class _Spec(ctypes.Structure):
    _fields_ = (
        ("version", c_char_p),
        ("config_hash", c_uint64),
        ("observation", POINTER(_Array)),
        ("kinds", POINTER(_Kind)),
        ("observation_count", c_int32),
        ("kind_count", c_int32),
        ("frame_height", c_int32),
        ("frame_width", c_int32),
    )


# Each entry has the type of the result, and then those of the arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "abi": (c_uint32,),
    "name": (c_char_p,),
    "create": (c_char_p, c_void_p, c_void_p, c_void_p),
    "destroy": (None, c_void_p),
    "reset": (c_char_p, c_void_p, c_uint32, c_void_p, c_void_p),
    "step": (c_char_p, c_void_p, c_int32, c_int32, c_void_p, c_void_p, c_void_p),
    "clone_state": (c_size_t, c_void_p, c_void_p, c_size_t),
    "restore_state": (c_char_p, c_void_p, c_void_p, c_size_t),
    "state_hash": (c_uint64, c_void_p),
    "render": (c_char_p, c_void_p, c_void_p),
}


@functools.cache
def _load(path: Path) -> dict[str, Any]:
    """Returns the functions of the library at an absolute path, by name without "millpond_"."""
    if not path.is_file():
        raise ConfigError(f'--library "{path}" is not a file')
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise ConfigError(f"cannot load the library {error}") from None
    found: dict[str, Any] = {}
    for name, (result, *arguments) in _FUNCTIONS.items():
        if function := getattr(library, f"millpond_{name}", None):
            function.restype = result
            function.argtypes = arguments
            found[name] = function
    if "abi" in found and (version := found["abi"]()) != ABI:
        raise ConfigError(
            f"the library {path} is for version {version} of millpond.h, "
            f"but this Millpond has version {ABI}"
        )
    needed = [name for name in _FUNCTIONS if name not in ABILITIES]
    if found.keys() & SNAPSHOT_ABILITIES:
        needed += SNAPSHOT_ABILITIES  # Either is useless without the other.
    if missing := [f"millpond_{name}" for name in needed if name not in found]:
        raise ConfigError(f"the library {path} lacks {', '.join(missing)}")
    if not found["name"]():
        raise ConfigError(f"millpond_name of the library {path} gives no name")
    return found


def name_of(path: Path) -> str:
    """Returns the name that the library at an absolute path gives its environment.

    Raises:
        ConfigError: The file cannot be loaded, or does not fit the header.
    """
    return _text(_load(path)["name"]())


class LibraryLane:
    """A `Lane` whose simulator writes straight into the shared arrays."""

    def __init__(
        self, path: Path, settings: Mapping[str, Any], drop_obs: Sequence[str] = ()
    ) -> None:
        self._drop_obs = drop_obs
        self._call = _load(path)
        self._sim = c_void_p()
        self._spec = _Spec()
        self._settings = _strings(settings)  # These are kept, since the spec may point into them.
        create = self._call["create"]
        if message := create(self._settings, ctypes.byref(self._sim), ctypes.byref(self._spec)):
            raise ConfigError(_text(message))

    def describe(self) -> LaneDescription:
        spec = self._spec
        has_observation = spec.observation and spec.observation_count > 0
        has_kinds = spec.kinds and spec.kind_count > 0
        if not (has_observation and has_kinds):
            raise ConfigError("millpond_create must give the spec an observation and a kind")
        self._obs_spaces = _observation_spaces(spec.observation[: spec.observation_count])
        self._action_space = _action_space(spec.kinds[: spec.kind_count])
        abilities = self._call.keys() & ABILITIES
        if spec.frame_height <= 0 or spec.frame_width <= 0:
            abilities.discard("render")
        observation = without(_as_space(nest(self._obs_spaces)), self._drop_obs)
        return LaneDescription(
            spaces=Spaces(observation, self._action_space).to_json(),
            version=_text(spec.version),
            config_hash=spec.config_hash,
            abilities=frozenset(abilities),
        )

    def attach(self, arrays: SharedArrays, row: int) -> None:
        self._arrays = arrays  # This keeps the addresses below valid.
        self._row = row
        # The simulator still writes an entry that is dropped, so that gets an array of its own.
        self._obs_rows = [
            arrays.obs[path][row, ...] if path in arrays.obs else np.zeros(box.shape, box.dtype)
            for path, box in self._obs_spaces.items()
        ]
        obs_addresses = [each.ctypes.data for each in self._obs_rows]
        self._obs = (c_void_p * len(obs_addresses))(*obs_addresses)
        self._outcome = arrays.outcomes[row, ...].ctypes.data
        self._kinds = arrays.actions.get((KIND,))
        paths: list[KeyPath] = [()]
        if isinstance(self._action_space, Branching):
            paths = [(name,) for name in self._action_space.branches]
        # Each kind of action has a column of choices, the address of its coordinates, or neither.
        self._parameters: list[tuple[Array | None, int | None]] = []
        for path in paths:
            column = arrays.actions.get(path)
            if column is not None and column.dtype.kind == "f":
                self._parameters.append((None, column[row].ctypes.data))
            else:
                self._parameters.append((column, None))

    def reset(self, seed: int, options: dict[str, Any], new_game: bool) -> bool:
        _check(self._call["reset"](self._sim, seed, _strings(options), self._obs))
        return False

    def generator_seed(self) -> None:
        return None

    def step(self) -> None:
        kind = 0 if self._kinds is None else self._kinds.item(self._row)
        choices, coordinates = self._parameters[kind]
        choice = 0 if choices is None else choices.item(self._row)
        _check(self._call["step"](self._sim, kind, choice, coordinates, self._obs, self._outcome))

    def clone_state(self) -> tuple[bytes, None]:
        size = self._call["clone_state"](self._sim, None, 0)
        state = ctypes.create_string_buffer(size)
        if (again := self._call["clone_state"](self._sim, state, size)) != size:
            raise MillpondError(f"millpond_clone_state gave a size of {size}, and then of {again}")
        return state.raw, None

    def restore_state(self, state: Any, of_wrappers: None) -> None:
        if not isinstance(state, bytes | bytearray):
            raise MillpondError(f"its state must be bytes, not {type(state).__name__}")
        aligned = ctypes.create_string_buffer(bytes(state))
        _check(self._call["restore_state"](self._sim, aligned, len(state)))

    def state_hash(self) -> Any:
        return self._call["state_hash"](self._sim)

    def render(self) -> Any:
        frame = np.zeros((self._spec.frame_height, self._spec.frame_width, 3), np.uint8)
        _check(self._call["render"](self._sim, frame.ctypes.data))
        return frame

    def close(self) -> None:
        self._call["destroy"](self._sim)


def _check(message: bytes | None) -> None:
    """Raises the message that a function of the library returned, if it returned one."""
    if message is not None:
        raise MillpondError(_text(message) or "it gave no reason")


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _strings(values: Mapping[str, Any]) -> Any:
    """Returns nested settings as the header wants them: "key=value" strings, ending in NULL."""
    pairs = []
    for path, value in flatten(values).items():
        text = value if isinstance(value, str) else json.dumps(value, default=_as_json)
        pairs.append(f"{dotted(path)}={text}")
    return (c_char_p * (len(pairs) + 1))(*map(str.encode, pairs))


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else str(value)


def _observation_spaces(arrays: list[_Array]) -> dict[KeyPath, spaces.Box]:
    """Returns a Box for each array of the observation, in the order of the spec."""
    boxes: dict[KeyPath, spaces.Box] = {}
    for array in arrays:
        name = _text(array.name)
        shape = tuple(size for size in array.shape if size)
        path = tuple(name.split(".")) if name else ()
        if not 0 <= array.dtype < len(_DTYPES) or min(shape, default=1) < 0:
            raise ConfigError(f'observation "{name}" has no such dtype or shape as the spec gives')
        if any(path[: len(other)] == other[: len(path)] for other in boxes):
            raise ConfigError(f'the name of observation "{name}" clashes with another')
        dtype: Any = _DTYPES[array.dtype]
        if np.issubdtype(dtype, np.integer):
            boxes[path] = spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
        else:
            boxes[path] = spaces.Box(-np.inf, np.inf, shape, dtype)
    return boxes


def _as_space(tree: Any) -> Any:
    """Turns nested dicts of spaces into nested Dict spaces."""
    if type(tree) is not dict:
        return tree
    return spaces.Dict({key: _as_space(branch) for key, branch in tree.items()})


def _action_space(kinds: list[_Kind]) -> spaces.Space[Any]:
    """Returns a plain space for a single kind with no name, and else a `Branching` one."""
    is_plain = len(kinds) == 1 and not kinds[0].name
    branches: dict[str, Any] = {}
    for kind in kinds:
        name = _text(kind.name)
        counts = (kind.choices, kind.coordinates)
        if min(counts) != 0 or name in branches or (is_plain and not any(counts)):
            raise ConfigError(
                f'kind "{name}" must have a name of its own, and either choices or coordinates'
            )
        if kind.choices:
            branches[name] = spaces.Discrete(kind.choices)
        elif kind.coordinates:
            branches[name] = spaces.Box(-1 if is_plain else 0, 1, (kind.coordinates,))
        else:
            branches[name] = None
    space: spaces.Space[Any] = branches[""] if is_plain else Branching(branches)
    return space
