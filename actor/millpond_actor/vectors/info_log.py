"""Adds up the entries of `info` that `env.log_info` names, so that their means can be reported.

Unlike an entry that is recorded, one that is logged may be missing from any step.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from millpond_core.data.arrays import Array, to_numpy
from millpond_core.errors import ConfigError, suggest
from millpond_core.system.run_info import Total

AT_THE_END = ":last"
"""A name with this ending counts its entry only on the last step of each episode."""

_MOST_KEYS_TO_SUGGEST = 100


class InfoLog:
    """For each step, call `read` and then `count`. Call `take` whenever totals are wanted.

    Args:
        names: Dotted names. One that leads to a mapping stands for all the numbers in it.

    Attributes:
        keys: The top-level keys of `info` that it may read.
        first_keys: The keys that the first step's infos had, once there has been a step.
    """

    def __init__(self, names: Sequence[str] = ()) -> None:
        self._names = names
        entries = [name.removesuffix(AT_THE_END) for name in names]
        self.keys = {*entries, *(entry.partition(".")[0] for entry in entries)}
        self.first_keys: set[str] | None = None
        self._step: dict[str, Array] = {}  # Each is [lanes], with NaN where a lane gave nothing.
        self._totals: dict[str, Total] = {}
        self._unseen = set(names)
        self._keys_seen: set[str] = set()

    def read(self, sources: Sequence[tuple[Mapping[str, Any], Array]]) -> None:
        """Looks at one step's infos, which are given as to `InfoPicker.pick`.

        Raises:
            ConfigError: An entry that is named is not a number.
        """
        if self.first_keys is None:
            self.first_keys = {str(key) for info, _ in sources for key in info}
        if not self._names:
            return
        self._step = {}
        for info, lanes in sources:
            if self._unseen and len(self._keys_seen) < _MOST_KEYS_TO_SUGGEST:
                self._keys_seen |= {key for key in map(str, info) if not key.startswith("_")}
            for name in self._names:
                entry = name.removesuffix(AT_THE_END)
                for found, values, given in _numbers_at(info, entry, lanes):
                    label = found + name.removeprefix(entry)
                    self._step[label] = np.where(given, values, self._step.get(label, np.nan))
                    self._unseen.discard(name)

    def count(self, ended: Array, lanes: Array | bool = True) -> None:
        """Adds the step's finite numbers in `lanes`. `ended` marks the episodes that it ends."""
        for label, values in self._step.items():
            counted = np.isfinite(values) & lanes
            if label.endswith(AT_THE_END):
                counted &= ended
            if count := int(np.count_nonzero(counted)):
                add_totals(self._totals, {label: Total(float(values[counted].sum()), count)})

    def take(self) -> dict[str, Total]:
        """Returns the totals since the last call, by name."""
        totals, self._totals = self._totals, {}
        return totals

    def describe_missing(self) -> list[str]:
        """Returns a warning for each name that no step has had."""
        return [
            f'env.log_info has "{name}", which has held no number so far.'
            if name.removesuffix(AT_THE_END) in self._keys_seen
            else f'env.log_info has "{name}", but no info has had it so far'
            + suggest(name, self._keys_seen)
            for name in sorted(self._unseen)
        ]


def add_totals(totals: dict[str, Total], more: Mapping[str, Total]) -> None:
    """Adds `more` to `totals`."""
    for name, total in more.items():
        before = totals.get(name, Total(0.0, 0))
        totals[name] = Total(before.sum + total.sum, before.samples + total.samples)


def means(totals: Mapping[str, Total]) -> dict[str, float]:
    """Returns the mean of each total, in the order of their names."""
    return {name: totals[name].sum / totals[name].samples for name in sorted(totals)}


def _numbers_at(info: Any, name: str, lanes: Array) -> Iterator[tuple[str, Array, Array]]:
    """Yields the name, the [lanes] values and the lanes that gave them, of what `name` leads to."""
    rest = name
    while rest:
        if not isinstance(info, Mapping):
            return
        # A key may have dots of its own.
        key, _, rest = (rest, "", "") if rest in info else rest.partition(".")
        if key not in info:
            return
        lanes = lanes & info.get(f"_{key}", True)
        info = info[key]
    if not lanes.any():
        return
    if isinstance(info, Mapping):
        yield from _numbers_under(info, name, lanes)
    elif (values := _one_number_a_lane(info, lanes)) is not None:
        yield name, values, lanes
    else:
        raise ConfigError(f'env.log_info has "{name}", which is not a number: take it out')


def _numbers_under(info: Any, name: str, lanes: Array) -> Iterator[tuple[str, Array, Array]]:
    for key, entry in info.items():
        if str(key).startswith("_"):
            continue
        given = lanes & info.get(f"_{key}", True)
        if isinstance(entry, Mapping):
            yield from _numbers_under(entry, f"{name}.{key}", given)
        elif given.any() and (values := _one_number_a_lane(entry, given)) is not None:
            yield f"{name}.{key}", values, given


def _one_number_a_lane(entry: Any, lanes: Array) -> Array | None:
    """Returns [lanes] floats, or None for an entry that is not made of real numbers.

    An array counts as its mean. An entry with no row for each lane is the whole vector's.
    """
    values = to_numpy(entry)
    if values.dtype == object and values.shape == lanes.shape:
        means = [np.nan if each is None else _mean(to_numpy(each)) for each in values[lanes]]
        if None in means:
            return None
        numbers = np.full(len(lanes), np.nan)
        numbers[lanes] = means
        return numbers
    if values.dtype.kind in "biuf" and values.shape[:1] == lanes.shape and values.size:
        return np.asarray(values.reshape(len(lanes), -1).mean(1, np.float64))
    mean = _mean(values)
    return None if mean is None else np.full(len(lanes), mean)


def _mean(values: Array) -> float | None:
    if values.dtype.kind not in "biuf":
        return None
    return float(values.mean(dtype=np.float64)) if values.size else np.nan
