"""Keeps a window table as it was at a snapshot's first moment, while the table goes on being used.

Priorities are copied at once. Steps are too large for that, so a writer waits rather than overwrite
one that is yet to be copied, and an edit or an archive first sets aside what it overwrites.
"""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.compression import Packed
from millpond_core.data.tree import KeyPath
from millpond_core.errors import MillpondError
from millpond_core.tensors.convert import on_host
from millpond_replay.tables.frames import Frame, grouped, rows_per_frame
from millpond_replay.tables.windows.archive import Archive
from millpond_replay.tables.windows.contents import Contents
from millpond_replay.tables.windows.part import STEP_INFO
from millpond_replay.tables.windows.reading import Reading

PATIENCE_SECONDS = 5.0
"""A snapshot that has held writers back for this long without copying a step is given up."""


class RingCopy:
    """The steps that the ring has now, as frames that are made later.

    Attributes:
        reason_to_give_up: If it is set, the next frame raises `MillpondError`.
    """

    def __init__(self, contents: Contents) -> None:
        self.reason_to_give_up = ""
        self._ring = ring = contents.ring
        self._next_number, self._end = ring.oldest, ring.head
        self._rows_per_frame = rows_per_frame(contents.spec.fields)
        self._blocking_since: float | None = None
        index = contents.index
        by_slot = {
            "priority": index.priorities,
            "rank": index.ranks if index.ranked else None,
            "given_priority": index.given,
        }
        self._by_slot: dict[KeyPath, Array] = {
            (name,): each[: ring.head + 1].copy()
            for name, each in by_slot.items()
            if each is not None
        }
        # For each field, what it was in each step that has been edited, by the step's number.
        self._originals: dict[KeyPath, dict[int, Array]] = {}

    def holds_back(self, oldest_after: int, now: float) -> bool:
        """Says whether a chunk must wait, if it would leave this step as the ring's oldest."""
        if oldest_after <= self._next_number or self._next_number == self._end:
            return False
        if self._blocking_since is None:
            self._blocking_since = now
        if now > self._blocking_since + PATIENCE_SECONDS:
            self.reason_to_give_up = "the disk held writers back for too long"
        return not self.reason_to_give_up

    def set_aside(self, slots: Array, paths: Iterable[KeyPath]) -> None:
        """Keeps these fields of these steps, which are about to be edited."""
        numbers = self._ring.numbers(slots)
        is_due = (self._next_number <= numbers) & (numbers < self._end)
        for path, column in on_host(self._ring.fields(slots[is_due], [*paths])).items():
            originals = self._originals.setdefault(path, {})
            rows = _rows_of(column)
            for place, number in enumerate(numbers[is_due].tolist()):
                if number not in originals:
                    originals[number] = rows[place : place + 1].copy()

    def frames(self) -> Iterator[Frame]:
        while self._next_number < self._end:
            if self.reason_to_give_up:
                raise MillpondError(self.reason_to_give_up)
            stop = min(self._next_number + self._rows_per_frame, self._end)
            numbers = np.arange(self._next_number, stop)
            arrays = on_host(self._ring.export(numbers, self._end))
            self._undo_edits(numbers, arrays)
            slots = self._ring.slots(numbers)
            arrays |= {name: each[slots] for name, each in self._by_slot.items()}
            self._next_number = stop
            self._blocking_since = None
            yield Frame("steps", {}, arrays)

    def _undo_edits(self, numbers: Array, arrays: dict[KeyPath, Array | Packed]) -> None:
        for path, originals in self._originals.items():
            # A next_X that has been edited is among those that have values of their own.
            own = arrays.get(("own", *path))
            listed = numbers if own is None else numbers[_rows_of(own)]
            rows = _rows_of(arrays["fields" if own is None else "values", *path])
            for place, number in enumerate(listed.tolist()):
                if number in originals:
                    rows[place : place + 1] = originals.pop(number)


class ArchiveCopy:
    """The windows that an archive has now, as frames that are made later."""

    def __init__(self, mark: str, archive: Archive) -> None:
        self._mark = mark
        self._archive = archive
        self._next_number, self._end = archive.oldest, archive.added
        self._made: deque[Frame] = deque()

    def set_aside(self, oldest_after: int) -> None:
        """Makes the frames of the windows before this one, which are about to go."""
        while self._next_number < min(oldest_after, self._end):
            archive = self._archive
            stop = min(self._next_number + rows_per_frame(archive.fields), self._end)
            windows = archive.get(np.arange(self._next_number, stop), Reading([*archive.fields]))
            columns = grouped("fields", windows.columns) | grouped("state", windows.state)
            columns |= {(name,): windows.info[name] for name in (*STEP_INFO, "key")}
            self._made.append(Frame("archive", {"mark": self._mark}, on_host(columns)))
            self._next_number = stop

    def frames(self) -> Iterator[Frame]:
        while self._made or self._next_number < self._end:
            if not self._made:
                self.set_aside(self._next_number + 1)
            yield self._made.popleft()


def _rows_of(column: Array | Packed) -> Array:
    return column.blocks if isinstance(column, Packed) else column
