"""A window table in a snapshot: its steps by number, whatever their slots and device."""

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from pydantic import BaseModel
from pydantic import Field as Bounds

from millpond_core.arrays import Array
from millpond_core.columns import on_host
from millpond_core.errors import MillpondError
from millpond_core.spec import Field
from millpond_core.tree import Path
from millpond_replay.snapshots.frames import Count, Frame, grouped, require, slab
from millpond_replay.windows.archive import Archive
from millpond_replay.windows.contents import Contents
from millpond_replay.windows.index import NOT_READY
from millpond_replay.windows.lanes import Lanes
from millpond_replay.windows.store import Pin, WindowStore

_INTEGERS, _FLOATS = Field("int64"), Field("float32")


class _Head(BaseModel):
    inserted: Count
    ready_so_far: Count
    served: dict[str, Count]
    updates: Count
    stale_updates: Count
    epochs: list[tuple[Count, Count]]
    generator: dict[str, Any]
    highest: float = Bounds(1.0, gt=0, le=float(np.finfo(np.float32).max))
    marked: dict[str, Count] = {}
    unscored: Count = 0
    writers: list[str] = []


def save_windows(store: WindowStore) -> Generator[Frame, None, None]:
    """The steps are those of the first frame's moment: writers wait rather than overwrite one that
    has not been copied. Priorities are as they are when copied, and an archived window that has
    gone by then is left out.
    """
    contents, arrays = store.contents, dict[Path, Array]()
    head = _Head(
        inserted=store.inserted,
        ready_so_far=store.limiter.added,
        served=store.served,
        updates=store.updates,
        stale_updates=store.stale_updates,
        epochs=store.keys.since(store.inserted - store.held),
        generator=dict(store.generator.bit_generator.state),
    )
    if contents is None:
        yield Frame("windows", head.model_dump(), arrays)
        return
    head.highest, head.unscored = contents.index.highest, contents.unscored
    head.marked, unfinished = dict(contents.marked), [np.empty(0, np.int64)]
    for number, (writer, lanes) in enumerate(contents.ring.writers.items()):
        head.writers.append(writer if isinstance(writer, str) else f"#{number}")
        arrays[str(number), "recent"] = lanes.recent.copy()
        arrays[str(number), "episode"] = lanes.episode.copy()
        unfinished.append(lanes.unfinished())
    archived = {mark: archive.added for mark, archive in contents.archives.items()}
    store.pin = pin = Pin(contents.ring.oldest)
    try:
        yield Frame("windows", head.model_dump(), arrays)
        yield from _steps(store, contents, pin, head.inserted, np.concatenate(unfinished))
    finally:
        store.pin = None
    for mark, archive in contents.archives.items():
        yield from _archived(mark, archive, archived[mark])


def _steps(
    store: WindowStore, contents: Contents, pin: Pin, end: int, unfinished: Array
) -> Iterator[Frame]:
    assert store.spec
    ring, index, size = contents.ring, contents.index, slab(store.spec.fields)
    while (first := pin.number) < end:
        if store.pin is not pin:
            raise MillpondError("the disk held writers back for too long")
        numbers = np.arange(first, min(first + size, end))
        arrays, slots = on_host(ring.export(numbers, end)), ring.slots(numbers)
        arrays["priority",] = priorities = index.priorities[slots]
        priorities[np.isin(numbers, unfinished)] = NOT_READY
        if index.ranked:
            arrays["rank",] = index.ranks[slots]
        pin.move(first + len(numbers))
        if pin.number == end:
            store.pin = None
        yield Frame("steps", {}, arrays)


def _archived(mark: str, archive: Archive, end: int) -> Iterator[Frame]:
    first, size = 0, slab(archive.fields)
    while (first := max(first, archive.added - archive.held)) < end:
        numbers = np.arange(first, first := min(first + size, end))
        columns, mask, keys = archive.get(numbers, [*archive.fields])
        columns = grouped("fields", columns) | {("mask",): mask, ("key",): keys}
        yield Frame("archive", {"mark": mark}, on_host(columns))


class WindowLoader:
    def __init__(self, store: WindowStore, frame: Frame) -> None:
        self._store, head = store, _Head.model_validate(frame.notes)
        if head.served.keys() != store.served.keys():
            raise ValueError(f"it had the sources {[*head.served]}, and now has {[*store.served]}")
        store.inserted, store.served = head.inserted, head.served
        store.updates, store.stale_updates = head.updates, head.stale_updates
        store.limiter.added, store.limiter.drawn = head.ready_so_far, sum(head.served.values())
        for first, epoch in head.epochs:
            store.keys.begin(epoch, first)
        store.generator.bit_generator.state = head.generator
        self._next = store.inserted - store.held
        if (contents := store.contents) is None:
            return
        contents.ring.head = head.inserted
        contents.index.raise_highest(head.highest)
        contents.marked |= head.marked
        contents.unscored, window = head.unscored, store.settings.window
        for number, writer in enumerate(head.writers):
            episode = frame.column((str(number), "episode"), _INTEGERS)
            recent = frame.column((str(number), "recent"), Field("int64", [window]), len(episode))
            require(episode.min() >= 0 and recent.max() <= head.inserted, "a lane has no such step")
            contents.ring.writers[writer] = lanes = Lanes(len(episode), window)
            lanes.recent[:], lanes.episode[:] = recent, episode

    def load(self, frame: Frame) -> None:
        store, contents = self._store, self._store.contents
        assert contents
        if frame.kind == "archive":
            archive, keys = (
                contents.archives[frame.notes["mark"]],
                frame.column(("key",), _INTEGERS),
            )
            mask = frame.column(("mask",), Field("bool", [store.settings.window]), len(keys))
            require(len(keys) <= archive.capacity, "an archive has too many windows")
            columns = frame.columns("fields", archive.fields, len(keys))
            archive.add(columns, mask, keys)
            contents.backing.flush()
            return
        priorities = frame.column(("priority",), _FLOATS)
        ranks = frame.column(("rank",), _FLOATS, len(priorities)) if contents.index.ranked else None
        numbers = np.arange(self._next, self._next + len(priorities))
        self._next += len(numbers)
        require(self._next <= store.inserted and np.isfinite(priorities).all(), "steps are wrong")
        contents.ring.load(numbers, frame)
        contents.index.load(contents.ring.slots(numbers), priorities, ranks)
        contents.backing.flush()

    def finish(self) -> None:
        require(self._next == self._store.inserted, "steps are missing")
