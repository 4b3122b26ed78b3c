"""Steps in order of arrival, each linked to the next of its lane: append, and gather windows."""

from collections.abc import Hashable, Sequence

import numpy as np

from millpond_core.arrays import Array
from millpond_core.chunk import Chunk
from millpond_core.columns import Column
from millpond_core.spec import Field, Spec
from millpond_core.tree import Path
from millpond_replay.rows.base import PADDING, Backing
from millpond_replay.snapshots.frames import Frame, grouped, require
from millpond_replay.windows.following import Following
from millpond_replay.windows.lanes import Lanes, follow

_CENSORED = ("censored",)


class Ring:
    """Step number n is in slot n % capacity + 1.

    A window's first step is its oldest, so it is whole for as long as that step is here.
    """

    def __init__(self, spec: Spec, capacity: int, window: int, backing: Backing) -> None:
        self.head = 0  # the number of the next step
        self.writers: dict[Hashable, Lanes] = {}
        self._capacity, self._window = capacity, window
        self._following = {
            path: Following(path, base, spec.fields[path], capacity, backing)
            for path, base in spec.pairs.items()
        }
        self._rows = backing.rows(self.dense(spec), capacity + 1)
        self._links = np.zeros(capacity + 1, np.int32)
        self._censored = np.zeros(capacity + 1, bool) if "censored" in spec else None

    @staticmethod
    def dense(spec: Spec) -> dict[Path, Field]:
        return {path: field for path, field in spec.fields.items() if path not in spec.pairs}

    @staticmethod
    def index_bytes(spec: Spec) -> int:
        """What a step takes besides its row."""
        return 4 + 4 * len(spec.pairs) + ("censored" in spec)

    @property
    def oldest(self) -> int:
        return max(self.head - self._capacity, 0)

    def slots(self, numbers: Array) -> Array:
        return np.asarray(numbers % self._capacity + 1)

    def numbers(self, slots: Array) -> Array:
        return np.asarray(self.oldest + (slots - 1 - self.oldest) % self._capacity)

    def append(self, writer: Hashable, chunk: Chunk) -> tuple[Array, Array]:
        """The slots that it overwrote, and those where windows start that it made ready."""
        if writer not in self.writers:
            self.writers[writer] = Lanes(chunk.lanes, self._window)
        slots, ready = self.writers[writer].add(chunk, self.head, self._links)
        self._put(slots, {path: chunk.rows(path) for path in self._rows.fields})
        for following in self._following.values():
            following.append(writer, chunk, self.head)
        self.head += chunk.steps
        return slots, ready

    def end_writer(self, writer: Hashable) -> Array:
        """The slots where windows start that will get no more steps."""
        for following in self._following.values():
            following.end_writer(writer, self.head)
        numbers = self.writers.pop(writer).unfinished()
        return self.slots(numbers[numbers >= self.oldest])

    def gather(self, starts: Array, paths: Sequence[Path]) -> tuple[dict[Path, Column], Array]:
        """Each field as [N, window, ...], and the mask."""
        slots = follow(self._links, starts, self._window)
        columns = self._rows.get(slots, [path for path in paths if path in self._rows.fields])
        columns |= {path: self._next(path, slots) for path in self._following if path in paths}
        mask = slots != PADDING
        if self._censored is not None:
            mask &= ~self._censored[slots]
        return {path: columns[path] for path in paths}, mask

    def export(self, numbers: Array, end: int) -> dict[Path, Column]:
        """Steps as they were when `end` was the head, for `load`.

        "next" is how many steps later each one's lane goes on, or 0.
        """
        after = self._links[slots := self.slots(numbers)].astype(np.int64)
        later = self.numbers(after)
        linked = (after != PADDING) & (later < end)
        columns = grouped("fields", self._rows.get(slots, self._rows.fields))
        columns["next",] = (later - numbers) * linked
        for path, following in self._following.items():
            columns["own", *path] = own = np.flatnonzero(following.has_own(slots) | ~linked)
            columns["values", *path] = self._next(path, slots[own])
        return columns

    def load(self, numbers: Array, frame: Frame) -> None:
        slots = self.slots(numbers)
        self._put(slots, frame.columns("fields", self._rows.fields, len(slots)))
        ahead = frame.column(("next",), Field("int64"), len(slots))
        require(((ahead >= 0) & (ahead < self.head - numbers)).all(), "a step leads nowhere")
        self._links[slots] = np.where(ahead > 0, self.slots(numbers + ahead), PADDING)
        for path, following in self._following.items():
            own = frame.column(("own", *path), Field("int64"))
            following.load(numbers[own], frame.column(("values", *path), following.field, len(own)))

    def _put(self, slots: Array, columns: dict[Path, Array]) -> None:
        self._rows.put(slots, columns)
        if self._censored is not None:
            self._censored[slots] = columns[_CENSORED]

    def _next(self, path: Path, slots: Array) -> Column:
        following = self._following[path]
        column = self._rows.get(self._links[slots], [following.base])[following.base]
        following.patch(column, slots)
        return column
