"""Picks the entries of a vector's `info` that are recorded as fields.

An `info` here is laid out as Gymnasium's vectors do it: `info[key]` has a row for each lane, and
`info["_" + key]`, if it is there, says which lanes really gave that entry.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from millpond_actor.vectors.info_log import InfoLog
from millpond_core.data.arrays import Array
from millpond_core.data.tree import KeyPath, at, dotted
from millpond_core.errors import ConfigError, suggest

RAW_REWARD = "raw_reward"
LARGEST_EXACT_INT = 2**53
"""A float64 holds every whole number up to this."""

_ALWAYS_WHOLE = ("episode_id", "episode_start")
# These are floats, so that the check of a chunk sees a fraction that a simulator gave.
_TIMING_DEFAULTS = {"ticks": 1.0, "censored": 0.0}


class InfoPicker:
    """Picks the same entries from every step. An entry's dtype widens when its values do.

    `raw_reward` is picked too, if the first step has one.

    Args:
        names: The dotted names of the entries, which every real step must have.
        timed: Whether the vector may report `ticks` and `censored`. If so they are picked too, with
            their defaults where a step lacks them.
        ints_as_floats: Whether Python's ints are picked as float64. Python code often writes 0 in
            a place that later holds 0.5, and a table's field cannot change its dtype.
        logged: The names for `log`.

    Attributes:
        log: It is shown every step's info.
        keys: The top-level keys of `info` that it may read.
        float_keys: Those of them under which Python's ints become floats.
    """

    def __init__(
        self,
        names: Sequence[str],
        timed: bool = True,
        ints_as_floats: bool = False,
        logged: Sequence[str] = (),
    ) -> None:
        self.log = InfoLog(logged)
        self._timing = _TIMING_DEFAULTS if timed else {}
        self._paths = [tuple(name.split(".")) for name in names if name not in self._timing]
        self._zeros: dict[KeyPath, Array] = {}  # Each has its entry's shape and dtype.
        self._started = False
        self.keys = {RAW_REWARD, *self._timing, *(path[0] for path in self._paths), *self.log.keys}
        self.float_keys = self.keys - set(_ALWAYS_WHOLE) if ints_as_floats else set()

    def pick(self, *sources: tuple[Mapping[str, Any], Array]) -> dict[KeyPath, Array]:
        """Returns the entries of one step, each [lanes, ...].

        Args:
            sources: Each is an `info`, and [lanes] flags of the lanes to take from it. A lane that
                no source covers gets zeros, or the default of a timing entry.

        Raises:
            ConfigError: An entry is missing, is not numeric, or has changed its shape.
        """
        self.log.read(sources)
        picked: dict[KeyPath, Array] = {}
        lane_count = len(sources[0][1])
        for key, default in self._timing.items():
            column = np.full(lane_count, default)
            for info, lanes in sources:
                if key in info:
                    given = lanes & info.get(f"_{key}", True)
                    if given.any():
                        column[given] = _scalars(info, key, given)[given]
            picked[(key,)] = column

        if any(RAW_REWARD in info for info, _ in sources) and (RAW_REWARD,) not in self._paths:
            if self._started:
                raise ConfigError(f'info entry "{RAW_REWARD}" must be on every step, or on none')
            self._paths.append((RAW_REWARD,))
        self._started = True

        for path in self._paths:
            is_raw_reward = path == (RAW_REWARD,)
            for info, lanes in sources:
                if not lanes.any():
                    continue
                values = _raw_reward(info, lanes) if is_raw_reward else _entry(info, path, lanes)
                if path not in self._zeros:
                    self._zeros[path] = np.zeros(
                        values.shape, self._first_dtype(path, info, values)
                    )
                zeros = self._zeros[path]
                if values.shape != zeros.shape:
                    raise ConfigError(
                        f'info entry "{dotted(path)}" had the shape {[*zeros.shape[1:]]} '
                        f"and now has {[*values.shape[1:]]}: give it one shape"
                    )
                self._zeros[path] = zeros.astype(np.result_type(zeros, values), copy=False)
                picked[path] = picked.get(path, zeros).astype(self._zeros[path].dtype)
                picked[path][lanes] = values[lanes]
            if path in self._zeros:  # No lane may have given it yet.
                picked.setdefault(path, self._zeros[path])
        return picked

    def _first_dtype(self, path: KeyPath, info: Any, values: Array) -> np.dtype[Any]:
        """Returns the dtype that an entry starts with, from its first step's `values`."""
        if values.dtype.kind != "i" or path[0] not in self.float_keys:
            return values.dtype
        given = np.asarray(at(info, path))
        typed = np.generic | np.ndarray
        is_python = given.dtype == object and not any(isinstance(each, typed) for each in given)
        is_exact = np.abs(values).max(initial=0) <= LARGEST_EXACT_INT
        is_loose = is_python or path == (RAW_REWARD,)
        return np.dtype(np.float64) if is_loose and is_exact else values.dtype


def batched(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Joins the infos of single environments into one, as a Gymnasium vector would."""
    info: dict[str, Any] = {}
    for key in {key for each in infos for key in each}:
        values = [each.get(key) for each in infos]
        info[f"_{key}"] = np.array([key in each for each in infos])
        if any(isinstance(value, Mapping) for value in values):
            info[key] = batched([value if isinstance(value, Mapping) else {} for value in values])
        else:
            info[key] = np.fromiter(values, object, len(values))
    return info


def _scalars(info: Any, key: str, lanes: Array) -> Array:
    values = _entry(info, (key,), lanes)
    if values.ndim > 1 or values.dtype.kind == "c":
        raise ConfigError(f'info entry "{key}" must be one real number a step')
    return values


def _raw_reward(info: Any, lanes: Array) -> Array:
    values = _scalars(info, RAW_REWARD, lanes)
    if values.dtype.kind == "u" and values.max() >= 2**63:
        raise ConfigError(f'info entry "{RAW_REWARD}" is {values.max()}, too large for an int64')
    return values.astype(np.float64 if values.dtype.kind == "f" else np.int64)


def _entry(info: Any, path: KeyPath, lanes: Array) -> Array:
    """Returns one entry as a [lanes, ...] array of numbers, which `lanes` must all have given."""
    name = f'the actor records info entry "{dotted(path)}"'
    for key in path:
        if not (isinstance(info, Mapping) and key in info):
            known = [k for k in info if not k.startswith("_")] if isinstance(info, Mapping) else []
            raise ConfigError(f"{name}, but a step's info lacks it{suggest(key, known)}")
        lacking = lanes & ~np.asarray(info.get(f"_{key}", True))
        if lacking.any():
            raise ConfigError(f"{name}, but the info of lane {lacking.argmax()} lacks it on a step")
        info = info[key]
    values = np.asarray(info)
    if values.dtype == object and values.shape == lanes.shape:
        # Gymnasium keeps what it cannot stack, such as lists, as one object for each lane.
        try:
            found = np.array([np.nan if each is None else each for each in values[lanes]])
        except ValueError:
            raise ConfigError(f"{name}, whose shape differs from lane to lane") from None
        values = np.zeros((len(lanes), *found.shape[1:]), found.dtype)
        values[lanes] = found
    if values.dtype.kind not in "biufc" or values.shape[:1] != lanes.shape:
        raise ConfigError(f"{name}, which is not a number or an array of them for each lane")
    return values
