"""A window table in a snapshot: its steps by number, whatever their slots and device."""

from collections.abc import Generator
from typing import Any

import numpy as np
import pydantic

from millpond_core.data.arrays import Array
from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath
from millpond_replay.tables.frames import Count, Frame, require, saved_id
from millpond_replay.tables.windows.archive import Archive
from millpond_replay.tables.windows.contents import Contents
from millpond_replay.tables.windows.copying import ArchiveCopy, RingCopy
from millpond_replay.tables.windows.inventory import WindowInventory
from millpond_replay.tables.windows.lanes import Lanes
from millpond_replay.tables.windows.part import STEP_INFO, Part

_INTEGER = Field("int64")
_FLOAT = Field("float32")


class _Head(pydantic.BaseModel):
    inserted: Count
    ready_so_far: Count
    served: dict[str, Count]
    updates: Count
    stale_updates: Count
    epochs: list[tuple[Count, Count]]
    generator: dict[str, Any]
    highest: float = pydantic.Field(1.0, gt=0, le=float(np.finfo(np.float32).max))
    marked: dict[str, Count] = pydantic.Field(default_factory=dict)
    unscored: Count = 0
    writers: list[str] = pydantic.Field(default_factory=list)
    oldest: Count
    field_updates: Count
    stale_field_updates: Count
    written_off: pydantic.FiniteFloat
    dataset: dict[str, str]


def save(store: WindowInventory) -> Generator[Frame, None, None]:
    """Yields the table as it is at the first frame, while it goes on being used."""
    head = _Head(
        inserted=store.inserted,
        ready_so_far=store.limiter.added,
        served=store.served,
        updates=store.updates,
        stale_updates=store.stale_updates,
        epochs=store.keys.since(store.oldest),
        oldest=store.oldest,
        field_updates=store.field_updates,
        stale_field_updates=store.stale_field_updates,
        written_off=store.limiter.written_off,
        dataset=store.dataset_spaces,
        generator=dict(store.generator.bit_generator.state),
    )
    contents = store.contents
    if contents is None:
        yield Frame("windows", head.model_dump(), {})
        return
    head.highest = contents.index.highest
    head.unscored = contents.unscored
    head.marked = dict(contents.marked)
    arrays: dict[KeyPath, Array] = {}
    for number, (writer, lanes) in enumerate(contents.ring.writers.items()):
        head.writers.append(saved_id(writer, number))
        arrays[str(number), "recent"] = lanes.recent.copy()
        arrays[str(number), "episode"] = lanes.episode.copy()
        arrays[str(number), "linked"] = lanes.linked.copy()
    copies: list[RingCopy | ArchiveCopy] = [ring_copy := RingCopy(contents)]
    store.ring_copy = ring_copy
    contents.ring.before_editing = ring_copy.set_aside
    for mark, archive in contents.archives.items():
        copies.append(archive_copy := ArchiveCopy(mark, archive))
        archive.before_dropping = archive_copy.set_aside
    try:
        yield Frame("windows", head.model_dump(), arrays)
        for copy in copies:
            yield from copy.frames()
    finally:
        store.ring_copy = None
        contents.ring.before_editing = None
        for archive in contents.archives.values():
            archive.before_dropping = None


class WindowLoader:
    """Fills a table whose capacity may have changed. If it has shrunk, the newest steps stay."""

    def __init__(self, store: WindowInventory, frame: Frame) -> None:
        head = _Head.model_validate(frame.notes)
        if head.served.keys() != store.served.keys():
            raise ValueError(f"it had the sources {[*head.served]}, and now has {[*store.served]}")
        store.inserted = head.inserted
        store.served = head.served
        store.updates = head.updates
        store.stale_updates = head.stale_updates
        store.field_updates = head.field_updates
        store.stale_field_updates = head.stale_field_updates
        store.dataset_spaces = head.dataset
        store.limiter.added = head.ready_so_far
        store.limiter.written_off = head.written_off
        store.limiter.drawn = sum(head.served.values())
        for first, epoch in head.epochs:
            store.keys.begin(epoch, first)
        store.generator.bit_generator.state = head.generator
        self._store = store
        self._window = store.settings.window
        self._next_number = head.oldest
        if contents := store.contents:
            contents.ring.head = head.inserted
            contents.ring.oldest = max(self._next_number, head.inserted - store.settings.capacity)
            contents.index.raise_highest(head.highest)
            contents.marked |= head.marked
            contents.unscored = head.unscored
            for number, writer in enumerate(head.writers):
                contents.ring.writers[writer] = self._lanes(frame, number)

    def load(self, frame: Frame) -> None:
        contents = self._store.contents
        assert contents
        if frame.kind == "archive":
            self._load_archive(contents.archives[frame.notes["mark"]], frame)
        else:
            self._load_steps(contents, frame)
        contents.backing.flush()

    def finish(self) -> None:
        require(self._next_number == self._store.inserted, "steps are missing")
        if contents := self._store.contents:
            contents.ring.finish_loading()

    def _lanes(self, frame: Frame, number: int) -> Lanes:
        episode = frame.column((str(number), "episode"), _INTEGER)
        recent = frame.column((str(number), "recent"), Field("int64", [self._window]), len(episode))
        linked = frame.column((str(number), "linked"), _INTEGER, len(episode))
        known = min(episode.min(), linked.min()) >= 0 and recent.max() <= self._store.inserted
        require(known, "a lane has no such step")
        lanes = Lanes(len(episode), self._store.settings)
        lanes.recent[:] = recent
        lanes.episode[:] = episode
        lanes.linked[:] = linked
        return lanes

    def _load_archive(self, archive: Archive, frame: Frame) -> None:
        keys = frame.column(("key",), _INTEGER)
        count, length = len(keys), self._store.settings.length
        require(count <= archive.capacity, "an archive has too many windows")
        info = {
            name: frame.column((name,), Field(dtype, [length]), count)
            for name, dtype in STEP_INFO.items()
        }
        columns = frame.columns("fields", archive.fields, count)
        state = frame.columns("state", archive.state_fields, count)
        archive.add(Part({**columns}, {**state}, info | {"key": keys}))

    def _load_steps(self, contents: Contents, frame: Frame) -> None:
        priorities = frame.column(("priority",), _FLOAT)
        ranks = frame.column(("rank",), _FLOAT, len(priorities)) if contents.index.ranked else None
        numbers = np.arange(self._next_number, self._next_number + len(priorities))
        self._next_number += len(numbers)
        sound = self._next_number <= self._store.inserted and np.isfinite(priorities).all()
        require(sound, "steps are wrong")
        contents.ring.load(numbers, frame)
        kept = numbers >= contents.ring.oldest
        slots = contents.ring.slots(numbers[kept])
        contents.index.load(slots, priorities[kept], None if ranks is None else ranks[kept])
        if ("given_priority",) in frame.arrays:
            given = frame.column(("given_priority",), _FLOAT, len(numbers))
            require(np.isfinite(given).all(), "a priority is not finite")
            contents.index.note_given(slots, given[kept])
