"""What a path table holds."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from millpond_core.arrays import Array
from millpond_core.batch import FlatBatch
from millpond_core.chunk import Chunk
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.spec import Spec, refuse
from millpond_core.tree import Path
from millpond_replay.paths import scan
from millpond_replay.paths.ready import Parcel, ReadyQueue
from millpond_replay.paths.storage import StepStorage
from millpond_replay.rows import host
from millpond_replay.rows.base import PADDING, grown
from millpond_replay.settings import PathSettings
from millpond_replay.store import Request, Store


@dataclass(frozen=True)
class Reservation:
    """Steps set aside for one batch, until they are consumed or released."""

    parcels: list[Parcel]
    slots: Array  # in the batch's shape
    steps: int


@dataclass
class OpenLanes:
    records: Array
    version: int | None = None  # of the newest chunk


class PathStore(Store):
    """A step is open, then ready, then reserved, then sampled; or it is dropped, and counted."""

    settings: PathSettings
    storage: StepStorage  # once it has had a chunk

    def __init__(self, name: str, settings: PathSettings, spec: Spec | None) -> None:
        super().__init__(name, settings, spec)
        self.version = 0
        self.ready = ReadyQueue()
        self.open = self.reserved = self.sampled = 0
        self.dropped = {"stale": 0, "writer_lost": 0, "server_lost": 0}
        self.lag = 0.0
        self.steps, self.cells = np.zeros(1, scan.STEP), np.zeros(1, scan.OPEN)
        self.steps["version"] = -1
        self.writers: dict[Hashable, OpenLanes] = {}
        self.serial = 0
        scan.compile_now()
        host.compile_now()

    @property
    def held(self) -> int:
        return self.open + self.ready.steps + self.reserved

    # Writing

    def check(self, writer: Hashable, chunk: Chunk) -> None:
        if "reward" not in chunk:
            refuse(
                f'field "reward" is required by table "{self.name}", and missing from this chunk'
            )
        super().check(writer, chunk)

    def _lanes_of(self, writer: Hashable) -> int | None:
        return len(self.writers[writer].records) if writer in self.writers else None

    def has_room(self, chunk: Chunk, stalled: bool) -> bool:
        """`stalled` says that no batch can leave before more steps come.

        Waiting would then be for ever, so a table that is not yet full takes one chunk too many.
        """
        capacity = self.settings.capacity
        if self.held + chunk.steps <= capacity:
            return True
        if self.reserved or not (stalled or self.ready.steps == 0):
            return False
        if self.held >= capacity:
            refuse(
                f'table "{self.name}" is full, and {self.open} of its {self.held} steps are in '
                "episodes that have not ended: raise its capacity above lanes times the longest "
                "episode plus a batch, or turn whole_episodes off"
            )
        return True

    def adopt(self, spec: Spec, share: Callable[[Path], float]) -> None:
        self.storage = StepStorage(spec, self._backing(spec, share), self.settings.capacity)
        self.spec, self.packed = spec, self.storage.backing.packed

    def open_writers(self) -> list[Hashable]:
        return list(self.writers)

    def pass_over(self, writer: Hashable, chunk: Chunk) -> None:
        """Counts a chunk that an earlier server may have served."""
        self.end_writer(writer)
        self.inserted += chunk.steps
        self.dropped["server_lost"] += chunk.steps

    def insert(self, writer: Hashable, chunk: Chunk) -> None:
        if self.packed is None:
            self.adopt(self.spec or chunk.spec, chunk.probe)
        slots = self.storage.put(chunk)
        self.steps = grown(self.steps, self.storage.slot_count)
        if len(self.cells) <= (needed := self.open + chunk.steps):
            self.cells = grown(self.cells, needed + needed // 4 + 1)
        if (lanes := self.writers.get(writer)) is None:
            lanes = self.writers[writer] = OpenLanes(np.zeros(chunk.lanes, scan.LANE))
        lanes.version = chunk.version
        version = -1 if chunk.version is None else chunk.version
        scan.link(self.steps, self.cells, lanes.records, slots, scan.inputs(chunk), version)
        self.inserted += chunk.steps
        self.open += chunk.steps
        self._make_ready(self._close(lanes, cut=not self.settings.whole_episodes))

    def end_writer(self, writer: Hashable) -> None:
        """Closes the writer's open paths by bootstrap, or drops them if they have no values."""
        if lanes := self.writers.pop(writer, None):
            parcel = self._close(lanes, cut=True)
            if self._has_values:
                self._make_ready(parcel)
            else:
                self._drop(parcel, "writer_lost")

    # Versions

    def advance(self, version: int) -> None:
        self.version = version
        if self.settings.max_lag is not None:
            for parcel in self.ready.remove(lambda each: self.is_stale(each.version)):
                self._drop(parcel, "stale")

    def is_stale(self, version: int | None, after_publishes: int = 0) -> bool:
        max_lag = self.settings.max_lag
        if version is None or max_lag is None:
            return False
        return self.version + after_publishes - version > max_lag

    # Sampling

    def check_request(self, request: Request) -> None:
        size, length = request.size, request.length
        if request.shares is not None or request.beta is not None:
            raise ConfigError(f'table "{self.name}" serves paths: shares and beta are for windows')
        if max(size or 0, length or 0) > self.settings.capacity:
            raise ConfigError(
                f'a batch of {size or length} steps cannot come from table "{self.name}", '
                f"whose capacity is {self.settings.capacity}"
            )
        if size and length and size % length:
            raise ConfigError(f"size {size} is not a whole number of sequences of length {length}")
        if self.spec:
            self.spec.select(request.fields, self.name)

    def supply(self, request: Request, enough: int) -> int:
        """How much of such batches the ready steps fill, padding included; exact below `enough`."""
        if request.length is None:
            return self.ready.steps
        _, bounds = self._sequences(request.length, enough)
        return (len(bounds) - 1) * request.length

    def reserve(self, request: Request) -> Reservation | None:
        """The oldest steps, if there are enough for a batch."""
        if self.ready.steps == 0:
            return None
        slots: Array | None = None
        if request.length:
            slots = self._first_sequences(request.size, request.length)
        elif (request.size or 0) <= self.ready.steps:
            slots = self.ready.peek(request.size or self.ready.steps)
        if slots is None:
            return None
        steps = int(np.count_nonzero(slots != PADDING))
        self.reserved += steps
        return Reservation(self.ready.take(steps), slots, steps)

    def gather(self, reservation: Reservation, request: Request) -> FlatBatch:
        assert self.spec
        slots = reservation.slots
        steps = self.steps.take(slots)
        names = ["advantage", "returns", "mask", "version"] + ["first"] * bool(request.length)
        info = {name: steps[name].copy() for name in names}
        if self.settings.normalize and (mask := info["mask"]).any():
            live = info["advantage"][mask].astype(np.float64)
            info["advantage"][mask] = (live - live.mean()) / max(live.std(), 1e-8)
        return FlatBatch(
            self.storage.get(slots, self.spec.select(request.fields, self.name)),
            self.storage.get_state(slots[0]) if request.length else {},
            {(name,): array for name, array in info.items()},
        )

    def consume(self, reservation: Reservation) -> None:
        slots = np.concatenate([parcel.slots for parcel in reservation.parcels])
        versions = self.steps["version"][slots]
        lags = np.maximum(self.version - versions[versions >= 0], 0)
        self.lag = float(lags.mean()) if len(lags) else 0.0
        self.storage.free(slots)
        self.reserved -= reservation.steps
        self.sampled += reservation.steps

    def release(self, reservation: Reservation) -> None:
        self.reserved -= reservation.steps
        for parcel in reservation.parcels:
            self._make_ready(parcel)

    def waiting_for(self, request: Request) -> str:
        wanted = f"{request.size} steps" if request.size else "a closed path"
        if request.size and request.length:
            wanted = f"{request.size // request.length} sequences"
        return (
            f'table "{self.name}" is waiting for {wanted}; it has {self.ready.steps} steps ready '
            f"and {self.open} in open paths, and has dropped {self.dropped['stale']} as stale"
        )

    @property
    def _has_values(self) -> bool:
        return self.spec is not None and "value" in self.spec

    def _close(self, lanes: OpenLanes, cut: bool) -> Parcel:
        settings = self.settings
        # With values of zero and lam 1, the advantage is the reward-to-go.
        lam = settings.lam if self._has_values else 1.0
        monte_carlo = settings.returns == "monte_carlo"
        place = self.serial
        slots = scan.close(
            self.steps, self.cells, lanes.records, cut, settings.gamma, lam, monte_carlo, place
        )
        self.serial += len(slots) + len(lanes.records)
        self.open -= len(slots)
        # Under a lag limit, what an older policy made goes first, or it would go stale in line.
        rank = 0
        if settings.max_lag is not None:
            rank = self.version if lanes.version is None else lanes.version
        return Parcel(rank, place, lanes.version, slots)

    def _make_ready(self, parcel: Parcel) -> None:
        if self.is_stale(parcel.version):
            self._drop(parcel, "stale")
        elif len(parcel.slots):
            self.ready.add(parcel)

    def _drop(self, parcel: Parcel, reason: str) -> None:
        self.storage.free(parcel.slots)
        self.dropped[reason] += len(parcel.slots)

    def _first_sequences(self, size: int | None, length: int) -> Array | None:
        ordered, bounds = self._sequences(length, size or self.ready.steps)
        if size and len(bounds) > size // length:
            bounds = bounds[: size // length + 1]
        elif bounds[-1] < len(ordered):
            raise MillpondError(
                f'table "{self.name}" cannot cut sequences of length {length}: it has recurrent '
                "state only from the start of each chunk, so length must be at least a chunk's"
            )
        elif size:
            return None
        positions = bounds[:-1] + np.arange(length)[:, None]
        return np.where(positions < bounds[1:], ordered.take(positions, mode="clip"), PADDING)

    def _sequences(self, length: int, steps: int) -> tuple[Array, Array]:
        # One step more than is needed shows whether the last sequence may end there.
        slots = self.ready.peek(steps + 1)
        may_start = np.ones(len(slots), bool)
        if self.spec and self.spec.state:
            may_start = self.steps["first"][slots] | self.storage.has_state(slots)
        return slots, scan.cut_sequences(self.steps["serial"][slots], may_start, length)
