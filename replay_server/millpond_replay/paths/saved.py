"""A path table in a snapshot.

Only the snapshot of a graceful stop has its steps. Any other could be restored after some of them
had been served.
"""

from collections.abc import Generator

import numpy as np
from pydantic import BaseModel

from millpond_core.arrays import Array
from millpond_core.chunk import Chunk
from millpond_core.columns import on_host
from millpond_core.spec import Field
from millpond_core.tree import Path
from millpond_replay.paths import scan
from millpond_replay.paths.ready import Parcel
from millpond_replay.paths.store import OpenLanes, PathStore
from millpond_replay.rows.base import grown
from millpond_replay.snapshots.frames import Count, Frame, grouped, require, slab

_NUMBERS, _OPEN_NUMBERS = (
    dict[Path, Field](
        {
            (name,): Field(record[name])
            for name in record.names or ()
            if name not in ("previous", "slot")
        }
    )
    for record in (scan.STEP, scan.OPEN)
)
_FLAGS, _COUNTS = Field("bool"), Field("int64")


class _Head(BaseModel):
    """The steps follow: those of each parcel, and then the open ones of each writer's lanes."""

    inserted: Count
    sampled: Count
    dropped: dict[str, Count]
    held: Count
    serial: Count
    parcels: list[tuple[Count, Count, Count | None, Count]] = []  # rank, place, version, steps
    writers: list[tuple[str, Count | None]] = []  # ids and versions


def save_paths(store: PathStore, final: bool) -> Generator[Frame, None, None]:
    head = _Head(
        inserted=store.inserted,
        sampled=store.sampled,
        dropped=store.dropped,
        held=store.held,
        serial=store.serial,
    )
    if not (final and store.spec and store.packed is not None):
        yield Frame("paths", head.model_dump(), {})
        return
    assert not store.reserved
    order, arrays = [np.empty(0, np.int64)], dict[Path, Array]()
    for parcel in store.ready.parcels:
        head.parcels.append((parcel.rank, parcel.place, parcel.version, len(parcel.slots)))
        order.append(parcel.slots)
    for number, (writer, lanes) in enumerate(store.writers.items()):
        head.writers.append((writer if isinstance(writer, str) else f"#{number}", lanes.version))
        arrays |= grouped(str(number), {(n,): lanes.records[n] for n in ("open", "in_episode")})
        chains = [_chain(store.cells, lane["newest"], lane["open"]) for lane in lanes.records]
        cells = store.cells[np.concatenate(chains)]
        arrays |= grouped(f"{number} open", {path: cells[path[0]] for path in _OPEN_NUMBERS})
        order.append(cells["slot"])
    yield Frame("paths", head.model_dump(), arrays)

    every, size = np.concatenate(order), slab(store.spec.fields)
    for start in range(0, len(every), size):
        slots = every[start : start + size]
        has_state = store.storage.has_state(slots) if store.spec.state else slots < 0
        columns = grouped("fields", store.storage.get(slots, [*store.spec.fields]))
        columns |= grouped("state", store.storage.get_state(slots[has_state]))
        columns |= grouped("step", {path: store.steps[path[0]][slots] for path in _NUMBERS})
        yield Frame("steps", {}, on_host(columns | {("has_state",): has_state}))


class PathLoader:
    def __init__(self, store: PathStore, head: Frame, final: bool) -> None:
        self._store, self._frame, self._final = store, head, final
        self._head = _Head.model_validate(head.notes)
        self._slots = [np.empty(0, np.int64)]

    def load(self, frame: Frame) -> None:
        store, has_state = self._store, frame.column(("has_state",), _FLAGS)
        assert store.spec
        if not self._final:
            return
        # As one long lane, in which next_X is mostly the following X again.
        columns = frame.columns("fields", store.spec.fields, len(has_state))
        chunk = Chunk({path: column[:, None] for path, column in columns.items()}, {}, {}, None)
        slots = store.storage.put(chunk)[:, 0]
        states = frame.columns("state", store.spec.state, int(has_state.sum()))
        store.storage.put_states(slots[has_state], states)
        store.storage.backing.flush()
        store.steps = grown(store.steps, store.storage.slot_count)
        for (name,), column in frame.columns("step", _NUMBERS, len(slots)).items():
            store.steps[name][slots] = column
        self._slots.append(slots)

    def finish(self) -> None:
        store, head = self._store, self._head
        store.inserted, store.sampled, store.serial = head.inserted, head.sampled, head.serial
        store.dropped |= head.dropped
        if not self._final:
            store.dropped["server_lost"] += head.held
            return
        slots = np.concatenate(self._slots)
        for rank, place, version, count in head.parcels:
            require(0 < count <= len(slots), "steps are missing")
            store.ready.add(Parcel(rank, place, version, slots[:count]))
            slots = slots[count:]
        for number, (writer, version) in enumerate(head.writers):
            counts = self._frame.column((str(number), "open"), _COUNTS)
            records = np.zeros(len(counts), scan.LANE)
            records["in_episode"] = self._frame.column((str(number), "in_episode"), _FLAGS)
            total = sum(counts.tolist())
            require(counts.min() >= 0 and total <= len(slots), "steps are missing")
            cells = np.zeros(total, scan.OPEN)
            for (name,), column in self._frame.columns(
                f"{number} open", _OPEN_NUMBERS, total
            ).items():
                cells[name] = column
            cells["slot"], slots = slots[:total], slots[total:]
            cells["previous"] = np.arange(total) + store.open
            records["open"], records["newest"] = counts, counts.cumsum() + store.open
            store.cells = np.concatenate([store.cells, cells])
            store.open = store.cells["slot"][0] = store.open + total
            store.writers[writer] = OpenLanes(records, version)
        require(len(slots) == 0 and store.held == head.held, "its steps do not add up")


def _chain(cells: Array, newest: int, count: int) -> Array:
    chain, previous = np.empty(count, np.int64), cells["previous"]
    for place in reversed(range(count)):
        chain[place], newest = newest, previous[newest]
    return chain
