"""Entries of a vector's `info`, picked to be recorded as fields."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from millpond_core.errors import ConfigError, suggest
from millpond_core.tree import Path, dotted

Array: TypeAlias = npt.NDArray[Any]  # not core's, whose module imports torch


RAW_REWARD = "raw_reward"
_TIMING = {"ticks": 1.0, "censored": 0.0}  # floats, so that a chunk's check sees what was given


class InfoPicker:
    """An entry keeps the dtype of its first step. Every transition must have it.

    Unless a vector is known not to be `timed`, `ticks` and `censored` are picked too, with their
    defaults where a step lacks them; and so is `raw_reward`, if the first step has one.
    """

    def __init__(self, names: Sequence[str], timed: bool = True) -> None:
        self._timing = _TIMING if timed else {}
        self._paths = [tuple(name.split(".")) for name in names if name not in self._timing]
        self._zeros: dict[Path, Array] = {}
        self._started = False
        self.keys = {RAW_REWARD, *self._timing, *(path[0] for path in self._paths)}

    def pick(self, *parts: tuple[Mapping[str, Any], Array]) -> dict[Path, Array]:
        """Each part is an `info`, and the lanes to take from it. Other lanes get zeros."""
        picked: dict[Path, Array] = {}
        for key, default in self._timing.items():
            picked[key,] = column = np.full(len(parts[0][1]), default)
            for info, lanes in parts:
                if key in info and (given := lanes & info.get(f"_{key}", True)).any():
                    column[given] = _numbers(info, key, given)[given]
        if any(RAW_REWARD in info for info, _ in parts) and (RAW_REWARD,) not in self._paths:
            if self._started:
                raise ConfigError(f'info entry "{RAW_REWARD}" must be on every step, or on none')
            self._paths.append((RAW_REWARD,))
        self._started = True
        for path in self._paths:
            for info, lanes in parts:
                if lanes.any():
                    raw = path == (RAW_REWARD,)
                    values = _raw_reward(info, lanes) if raw else _entry(info, path, lanes)
                    zeros = self._zeros.setdefault(path, np.zeros_like(values))
                    if values.shape != zeros.shape or not np.can_cast(values.dtype, zeros.dtype):
                        raise ConfigError(
                            f'info entry "{dotted(path)}" was {zeros.dtype}{[*zeros.shape[1:]]} '
                            f"and is now {values.dtype}{[*values.shape[1:]]}: give it one type"
                        )
                    picked.setdefault(path, zeros.copy())[lanes] = values[lanes]
            picked.setdefault(path, self._zeros[path])
        return picked


def batched(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Single environments' infos, as a Gymnasium vector would give them."""
    info: dict[str, Any] = {}
    for key in {key for each in infos for key in each}:
        values = [each.get(key) for each in infos]
        info[f"_{key}"] = np.array([key in each for each in infos])
        if any(isinstance(value, Mapping) for value in values):
            info[key] = batched([value if isinstance(value, Mapping) else {} for value in values])
        else:
            info[key] = np.fromiter(values, object, len(values))
    return info


def _numbers(info: Any, key: str, lanes: Array) -> Array:
    values = _entry(info, (key,), lanes)
    if values.ndim > 1 or values.dtype.kind == "c":
        raise ConfigError(f'info entry "{key}" must be one real number a step')
    return values


def _raw_reward(info: Any, lanes: Array) -> Array:
    values = _numbers(info, RAW_REWARD, lanes)
    if values.dtype.kind == "u" and values.max() >= 2**63:
        raise ConfigError(f'info entry "{RAW_REWARD}" is {values.max()}, too large for an int64')
    return values.astype(np.float64 if values.dtype.kind == "f" else np.int64)


def _entry(info: Any, path: Path, lanes: Array) -> Array:
    name = f'the actor records info entry "{dotted(path)}"'
    for key in path:
        if not (isinstance(info, Mapping) and key in info):
            known = [k for k in info if not k.startswith("_")] if isinstance(info, Mapping) else []
            raise ConfigError(f"{name}, but a step's info lacks it{suggest(key, known)}")
        # Gymnasium's vectors fill in zeros, and say where under "_key".
        if (lacking := lanes & ~np.asarray(info.get(f"_{key}", True))).any():
            raise ConfigError(f"{name}, but the info of lane {lacking.argmax()} lacks it on a step")
        info = info[key]
    values = np.asarray(info)
    if values.dtype == object and values.shape == lanes.shape:  # as Gymnasium keeps lists
        try:
            found = np.array(values[lanes].tolist())
        except ValueError:
            raise ConfigError(f"{name}, whose shape differs from lane to lane") from None
        values = np.zeros((len(lanes), *found.shape[1:]), found.dtype)
        values[lanes] = found
    if values.dtype.kind not in "biufc" or values.shape[:1] != lanes.shape:
        raise ConfigError(f"{name}, which is not a number or an array of them for each lane")
    return values
