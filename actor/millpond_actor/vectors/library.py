"""A simulator behind include/millpond.h. ctypes releases the GIL for each call."""

import ctypes
import functools
import json
from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from millpond_actor.vectors.board import Board
from millpond_actor.vectors.lanes import ABILITIES, Description
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.spaces import KIND, Branching, Spaces
from millpond_core.tree import dotted, flatten, nest

ABI = 1
HEADER = Path(__file__).parent.parent / "include/millpond.h"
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
        *((name, c_int32) for name in ("observation_count", "kind_count", "height", "width")),
    )


_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result's type, and then the arguments'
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
def load(path: Path) -> dict[str, Any]:
    """The functions that the library at an absolute path has, by name without the prefix."""
    if not path.is_file():
        raise ConfigError(f'--library "{path}" is not a file')
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise ConfigError(f"cannot load the library {error}") from None
    found: dict[str, Any] = {}
    for name, (result, *arguments) in _FUNCTIONS.items():
        if function := getattr(library, f"millpond_{name}", None):
            function.restype, function.argtypes, found[name] = result, arguments, function
    if "abi" in found and (version := found["abi"]()) != ABI:
        raise ConfigError(
            f"the library {path} is for version {version} of millpond.h, "
            f"but this Millpond has version {ABI}"
        )
    needed = [name for name in _FUNCTIONS if name not in ABILITIES]
    needed += ABILITIES[:2] if found.keys() & ABILITIES[:2] else ()
    if missing := [f"millpond_{name}" for name in needed if name not in found]:
        raise ConfigError(f"the library {path} lacks {', '.join(missing)}")
    if not found["name"]():
        raise ConfigError(f"millpond_name of the library {path} gives no name")
    return found


def name_of(path: Path) -> str:
    return _text(load(path)["name"]())


class LibraryLane:
    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self._call, self._sim, self._spec = load(path), c_void_p(), _Spec()
        self._settings = _strings(settings)  # kept, since the spec may point into them
        arguments = self._settings, ctypes.byref(self._sim), ctypes.byref(self._spec)
        if message := self._call["create"](*arguments):
            raise ConfigError(_text(message))

    def describe(self) -> Description:
        spec = self._spec
        if not (
            spec.observation and spec.kinds and min(spec.observation_count, spec.kind_count) > 0
        ):
            raise ConfigError("millpond_create must give the spec an observation and a kind")
        self._arrays = _observation(spec.observation[: spec.observation_count])
        self._action = _action(spec.kinds[: spec.kind_count])
        able = self._call.keys() & ABILITIES
        able -= set() if min(spec.height, spec.width) > 0 else {"render"}
        both = Spaces(_space(nest(self._arrays)), self._action)
        return Description(both.to_json(), _text(spec.version), spec.config_hash, frozenset(able))

    def attach(self, board: Board, row: int) -> None:
        self._board, self._row = board, row
        rows = [board.obs[path][row, ...].ctypes.data for path in self._arrays]
        self._obs = (c_void_p * len(rows))(*rows)
        self._outcome = board.outcomes[row, ...].ctypes.data
        self._kinds = board.actions.get((KIND,))
        branches = getattr(self._action, "branches", None)
        self._parameters = []  # by kind: its column of choices, and the address of its coordinates
        for path in [(name,) for name in branches] if branches else [()]:
            column = board.actions.get(path)
            if column is not None and column.dtype.kind == "f":
                self._parameters.append((None, column[row].ctypes.data))
            else:
                self._parameters.append((column, None))  # type: ignore[arg-type]

    def reset(self, seed: int, options: dict[str, Any]) -> None:
        _check(self._call["reset"](self._sim, seed, _strings(options), self._obs))

    def step(self) -> None:
        kind = 0 if self._kinds is None else self._kinds.item(self._row)
        choices: Any
        choices, point = self._parameters[kind]
        choice = 0 if choices is None else choices.item(self._row)
        _check(self._call["step"](self._sim, kind, choice, point, self._obs, self._outcome))

    def clone_state(self) -> tuple[bytes, list[int]]:
        size = self._call["clone_state"](self._sim, None, 0)
        state = ctypes.create_string_buffer(size)
        if (again := self._call["clone_state"](self._sim, state, size)) != size:
            raise MillpondError(f"millpond_clone_state gave a size of {size}, and then of {again}")
        return state.raw, []

    def restore_state(self, state: Any, clocks: list[int]) -> None:
        if not isinstance(state, bytes | bytearray):
            raise MillpondError(f"its state must be bytes, not {type(state).__name__}")
        aligned = ctypes.create_string_buffer(bytes(state))
        _check(self._call["restore_state"](self._sim, aligned, len(state)))

    def state_hash(self) -> Any:
        return self._call["state_hash"](self._sim)

    def render(self) -> Any:
        frame = np.zeros((self._spec.height, self._spec.width, 3), np.uint8)
        _check(self._call["render"](self._sim, frame.ctypes.data))
        return frame

    def close(self) -> None:
        self._call["destroy"](self._sim)


def _check(message: bytes | None) -> None:
    if message is not None:
        raise MillpondError(_text(message) or "it gave no reason")


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _strings(values: Mapping[str, Any]) -> Any:
    pairs = [
        f"{dotted(path)}={value if isinstance(value, str) else json.dumps(value, default=str)}"
        for path, value in flatten(values).items()
    ]
    return (c_char_p * (len(pairs) + 1))(*map(str.encode, pairs))


def _observation(arrays: list[_Array]) -> dict[tuple[str, ...], spaces.Box]:
    boxes: dict[tuple[str, ...], spaces.Box] = {}
    for array in arrays:
        name, shape = _text(array.name), tuple(size for size in array.shape if size)
        path = tuple(name.split(".")) if name else ()
        if not 0 <= array.dtype < len(_DTYPES) or min(shape, default=1) < 0:
            raise ConfigError(f'observation "{name}" has no such dtype or shape as the spec gives')
        if any(path[: len(other)] == other[: len(path)] for other in boxes):
            raise ConfigError(f'the name of observation "{name}" clashes with another')
        dtype: Any = _DTYPES[array.dtype]
        whole = np.iinfo(dtype) if np.issubdtype(dtype, np.integer) else None
        low, high = (whole.min, whole.max) if whole else (-np.inf, np.inf)
        boxes[path] = spaces.Box(low, high, shape, dtype)
    return boxes


def _space(tree: Any) -> spaces.Space[Any]:
    return spaces.Dict({k: _space(v) for k, v in tree.items()}) if type(tree) is dict else tree


def _action(kinds: list[_Kind]) -> spaces.Space[Any]:
    plain = len(kinds) == 1 and not kinds[0].name
    branches: dict[str, spaces.Space[Any] | None] = {}
    for kind in kinds:
        name, counts = _text(kind.name), (kind.choices, kind.coordinates)
        if min(counts) != 0 or name in branches or (plain and not any(counts)):
            raise ConfigError(
                f'kind "{name}" must have a name of its own, and either choices or coordinates'
            )
        box = spaces.Box(-plain, 1, (kind.coordinates,)) if kind.coordinates else None
        branches[name] = spaces.Discrete(kind.choices) if kind.choices else box
    return (plain and branches[""]) or Branching(branches)
