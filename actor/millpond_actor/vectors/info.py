"""Entries of a vector's `info`, picked to be recorded as fields."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from millpond_core.errors import ConfigError, suggest
from millpond_core.tree import Path, dotted

Array: TypeAlias = npt.NDArray[Any]  # not core's, whose module imports torch


class InfoPicker:
    """An entry keeps the dtype of its first step. Every transition must have it."""

    def __init__(self, names: Sequence[str]) -> None:
        self._paths = [tuple(name.split(".")) for name in names]
        self._zeros: dict[Path, Array] = {}

    def pick(self, *parts: tuple[Mapping[str, Any], Array]) -> dict[Path, Array]:
        """Each part is an `info`, and the lanes to take from it. Other lanes get zeros."""
        picked: dict[Path, Array] = {}
        for path in self._paths:
            for info, lanes in parts:
                if lanes.any():
                    values = _entry(info, path, lanes)
                    zeros = self._zeros.setdefault(path, np.zeros_like(values))
                    if values.shape != zeros.shape or not np.can_cast(values.dtype, zeros.dtype):
                        raise ConfigError(
                            f'info entry "{dotted(path)}" was {zeros.dtype}{[*zeros.shape[1:]]} '
                            f"and is now {values.dtype}{[*values.shape[1:]]}: give it one type"
                        )
                    picked.setdefault(path, zeros.copy())[lanes] = values[lanes]
            picked.setdefault(path, self._zeros[path])
        return picked


def _entry(info: Any, path: Path, lanes: Array) -> Array:
    name = f'env.record_info has "{dotted(path)}"'
    for key in path:
        if not (isinstance(info, Mapping) and key in info):
            known = [k for k in info if not k.startswith("_")] if isinstance(info, Mapping) else []
            raise ConfigError(f"{name}, but a step's info does not{suggest(key, known)}")
        # Gymnasium's vectors fill in zeros, and say where under "_key".
        if (lacking := lanes & ~np.asarray(info.get(f"_{key}", True))).any():
            raise ConfigError(f"{name}, but the info of lane {lacking.argmax()} lacks it on a step")
        info = info[key]
    values = np.asarray(info)
    if values.dtype == object and values.shape == lanes.shape:  # as Gymnasium keeps lists
        found = np.array(values[lanes].tolist())
        values = np.zeros((len(lanes), *found.shape[1:]), found.dtype)
        values[lanes] = found
    if values.dtype.kind not in "biufc" or values.shape[:1] != lanes.shape:
        raise ConfigError(f"{name}, which is not a number or an array of them for each lane")
    return values
