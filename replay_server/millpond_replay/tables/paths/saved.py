"""A path table in a snapshot.

Only the snapshot of a graceful stop has its steps. Any other could be restored after some of them
had been served.
"""

from collections.abc import Generator
from typing import TypeAlias

import numpy as np
from pydantic import BaseModel

from millpond_core.data.arrays import Array
from millpond_core.data.chunk import Chunk
from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath
from millpond_core.tensors.convert import on_host
from millpond_replay.tables.frames import Count, Frame, grouped, require, rows_per_frame, saved_id
from millpond_replay.tables.paths import scan
from millpond_replay.tables.paths.inventory import PathInventory
from millpond_replay.tables.paths.ready import Parcel
from millpond_replay.tables.paths.reservation import PathReservation
from millpond_replay.tables.rows.base import grown

_FLAG = Field("bool")
_COUNT = Field("int64")
_FLOAT = Field("float32")

# These names and dtypes are the stored format. `scan.STEP` and `scan.OPEN` have members of the same
# names, and one that is renamed there must be mapped back to its name here.
_STEP_COLUMNS: dict[KeyPath, Field] = {
    ("version",): _COUNT,
    ("serial",): Field("uint32"),
    ("advantage",): _FLOAT,
    ("returns",): _FLOAT,
    ("mask",): _FLAG,
    ("first",): _FLAG,
}
_OPEN_COLUMNS: dict[KeyPath, Field] = {
    ("reward",): _FLOAT,
    ("value",): _FLOAT,
    ("next_value",): _FLOAT,
    ("ticks",): Field("int32"),
    ("terminated",): _FLAG,
    ("ended",): _FLAG,
}


_SavedParcel: TypeAlias = tuple[
    Count, Count, Count | None, Count
]  # Rank, place, version and steps.


class _Head(BaseModel):
    """The steps follow: those that are ready, those in doubt, and each writer's open ones."""

    inserted: Count
    sampled: Count
    dropped: dict[str, Count]
    held: Count
    serial: Count
    parcels: list[_SavedParcel] = []
    in_doubt: dict[str, list[_SavedParcel]] = {}
    writers: list[tuple[str, Count | None]] = []  # Id and version.


def save(store: PathInventory, final: bool) -> Generator[Frame, None, None]:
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
    order = [np.empty(0, np.int64)]

    def listed(parcels: list[Parcel]) -> list[_SavedParcel]:
        order.extend(each.slots for each in parcels)
        return [(each.rank, each.place, each.version, len(each.slots)) for each in parcels]

    head.parcels = listed(store.ready.parcels)
    head.in_doubt = {name: listed(each.parcels) for name, each in store.in_doubt.items()}
    arrays: dict[KeyPath, Array] = {}
    for number, (writer, lanes) in enumerate(store.writers.items()):
        head.writers.append((saved_id(writer, number), lanes.version))
        arrays[str(number), "open"] = lanes.records["open"]
        arrays[str(number), "in_episode"] = lanes.records["in_episode"]
        chains = [_chain(store.cells, lane["newest"], lane["open"]) for lane in lanes.records]
        cells = store.cells[np.concatenate(chains)]
        arrays |= grouped(f"{number} open", {path: cells[path[0]] for path in _OPEN_COLUMNS})
        order.append(cells["slot"])
    yield Frame("paths", head.model_dump(), arrays)

    all_slots = np.concatenate(order)
    size = rows_per_frame(store.spec.fields)
    for start in range(0, len(all_slots), size):
        slots = all_slots[start : start + size]
        has_state = store.storage.has_state(slots)
        columns = grouped("fields", store.storage.get(slots, [*store.spec.fields]))
        columns |= grouped("state", store.storage.get_state(slots[has_state]))
        columns |= grouped("step", {path: store.steps[path[0]][slots] for path in _STEP_COLUMNS})
        columns["has_state",] = has_state
        yield Frame("steps", {}, on_host(columns))


class PathLoader:
    def __init__(self, store: PathInventory, head: Frame, final: bool) -> None:
        self._store = store
        self._head_frame = head
        self._head = _Head.model_validate(head.notes)
        self._final = final
        self._slots = [np.empty(0, np.int64)]

    def load(self, frame: Frame) -> None:
        store = self._store
        has_state = frame.column(("has_state",), _FLAG)
        assert store.spec
        if not self._final:
            return
        # The steps go in as one long lane, in which next_X is mostly the following X again.
        columns = frame.columns("fields", store.spec.fields, len(has_state))
        chunk = Chunk({path: column[:, None] for path, column in columns.items()}, {}, {}, None)
        slots = store.storage.put(chunk)[:, 0]
        states = frame.columns("state", store.spec.state, int(has_state.sum()))
        store.storage.put_states(slots[has_state], states)
        store.storage.backing.flush()
        store.steps = grown(store.steps, store.storage.slot_count)
        for (name,), column in frame.columns("step", _STEP_COLUMNS, len(slots)).items():
            store.steps[name][slots] = column
        self._slots.append(slots)

    def finish(self) -> None:
        store, head = self._store, self._head
        store.inserted = head.inserted
        store.sampled = head.sampled
        store.serial = head.serial
        store.dropped |= head.dropped
        if not self._final:
            store.dropped["server_lost"] += head.held
            return
        slots = np.concatenate(self._slots)

        def parcel_of(saved: _SavedParcel) -> Parcel:
            nonlocal slots
            rank, place, version, count = saved
            require(0 < count <= len(slots), "steps are missing")
            own, slots = slots[:count], slots[count:]
            return Parcel(rank, place, version, own)

        for saved in head.parcels:
            store.ready.add(parcel_of(saved))
        for name, batch in head.in_doubt.items():
            steps = sum(count for *_, count in batch)
            store.in_doubt[name] = PathReservation.of([*map(parcel_of, batch)], steps)
            store.reserved += steps
        for number, (writer, version) in enumerate(head.writers):
            records = self._reopen_lanes(number, slots)
            store.writers[writer] = scan.OpenLanes(records, version)
            slots = slots[records["open"].sum() :]
        require(len(slots) == 0 and store.held == head.held, "its steps do not add up")

    def _reopen_lanes(self, number: int, slots: Array) -> Array:
        """Gives one writer's open steps, the first of `slots`, new cells. Returns its lanes."""
        store, frame = self._store, self._head_frame
        counts = frame.column((str(number), "open"), _COUNT)
        total = sum(counts.tolist())
        require(counts.min() >= 0 and total <= len(slots), "steps are missing")
        cells = np.zeros(total, scan.OPEN)
        for (name,), column in frame.columns(f"{number} open", _OPEN_COLUMNS, total).items():
            cells[name] = column
        cells["slot"] = slots[:total]
        # The new cells follow those so far, in order, so each one's step before is the cell before.
        cells["previous"] = np.arange(total) + store.open
        records = np.zeros(len(counts), scan.LANE)
        records["in_episode"] = frame.column((str(number), "in_episode"), _FLAG)
        records["open"] = counts
        records["newest"] = counts.cumsum() + store.open
        store.cells = np.concatenate([store.cells, cells])
        store.open += total
        store.cells["slot"][0] = store.open
        return records


def _chain(cells: Array, newest: int, count: int) -> Array:
    """Returns the cells of a lane's open steps, oldest first."""
    chain = np.empty(count, np.int64)
    previous = cells["previous"]
    cell = newest
    for place in reversed(range(count)):
        chain[place] = cell
        cell = previous[cell]
    return chain
