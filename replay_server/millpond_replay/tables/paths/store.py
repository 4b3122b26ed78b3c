"""How a path table takes steps, closes their paths, and serves them."""

import logging
from collections.abc import Callable, Generator, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.batch import FlatBatch, mean_lag
from millpond_core.data.chunk import Chunk
from millpond_core.data.spec import MAY_BE_VECTORS, Spec, refuse
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.system.settings import MAX_PREFETCH
from millpond_replay.tables.frames import Frame, Loader
from millpond_replay.tables.paths import credit, saved, scan
from millpond_replay.tables.paths.inventory import PathInventory
from millpond_replay.tables.paths.ready import Parcel
from millpond_replay.tables.paths.reservation import PathReservation
from millpond_replay.tables.paths.scan import OpenLanes
from millpond_replay.tables.paths.settings import PathSettings
from millpond_replay.tables.requests import Demand, Order, Request, Shortage
from millpond_replay.tables.rows import fast_copy, next_field
from millpond_replay.tables.rows.base import grown

log = logging.getLogger("millpond")


def fault_for_advantages(spec: Spec) -> str | None:
    """Says why the rewards or values of such steps would not do for GAE, if that is so."""
    if ("value" in spec) != ("next_value" in spec):
        missing = "next_value" if "value" in spec else "value"
        return f'field "{missing}" is missing: "value" and "next_value" go together'
    for name in MAY_BE_VECTORS:
        if name in spec and spec.fields[name,].shape:
            return f'field "{name}" must be one number a step, not {spec.fields[name,]}'
    return None


class PathStore(PathInventory):
    """A step is open, then ready, then reserved, then sampled. Or it is dropped, and counted.

    Its fields stay in one slot of `storage` throughout. All else moves only the slot's number.
    """

    def __init__(self, name: str, settings: PathSettings, spec: Spec | None = None) -> None:
        if spec and (fault := fault_for_advantages(spec)):
            raise ConfigError(f'in the spec of table "{name}", {fault}')
        super().__init__(name, settings, spec)
        self._highest_written_version = 0
        self._has_warned_of_versions = False
        for module in (fast_copy, next_field, scan):
            module.compile_now()

    # Writing

    def check(self, writer: Hashable, chunk: Chunk) -> None:
        if "reward" not in chunk:
            refuse(
                f'field "reward" is required by table "{self.name}", and missing from this chunk'
            )
        if fault := fault_for_advantages(chunk.spec):
            refuse(f'{fault}, since table "{self.name}" computes advantages')
        super().check(writer, chunk)

    def clear(self) -> None:
        parcels = [self._close_paths(lanes, cut=True) for lanes in self.writers.values()]
        for parcel in (*parcels, *self.ready.remove(lambda _: True)):
            self._drop(parcel, "cleared")

    def has_room(self, chunk: Chunk, stalled: bool) -> bool:
        capacity = self.settings.capacity
        held = self.held - self._steps_in_doubt
        if held + chunk.steps <= capacity:
            return True
        room_may_come = self.reserved > self._steps_in_doubt or (self.ready.steps and not stalled)
        if room_may_come:
            return False
        if held >= capacity:
            refuse(
                f'table "{self.name}" is full, and {self.open} of its {held} steps are in '
                "episodes that have not ended: raise its capacity above lanes times the longest "
                "episode plus a batch, or turn whole_episodes off"
            )
        # Waiting would be for ever, so a table that is not yet full takes one chunk too many.
        return True

    def insert(self, writer: Hashable, chunk: Chunk) -> None:
        if self.packed is None:
            self.adopt(self.spec or chunk.spec, chunk.probe)
        slots = self.storage.put(chunk)
        self.steps = grown(self.steps, self.storage.slot_count)
        if writer not in self.writers:
            self.writers[writer] = OpenLanes(np.zeros(chunk.lanes, scan.LANE))
        lanes = self.writers[writer]
        lanes.version = chunk.version
        version = -1 if chunk.version is None else chunk.version
        self._highest_written_version = max(self._highest_written_version, version)
        self.inserted += chunk.steps
        if self.settings.whole_episodes:
            self._open_paths(lanes, slots, chunk, version)
            parcel = self._close_paths(lanes, cut=False)
        else:
            closed = scan.close_chunk(
                self.steps,
                lanes.records,
                slots,
                scan.inputs(chunk),
                version,
                self._rule,
                self.serial,
            )
            parcel = self._parcel_of(lanes, closed)
        if chunk.first_versions is not None:
            self.steps["version"][slots[0, chunk.real[0]]] = chunk.first_versions[chunk.real[0]]
        self._make_ready(parcel)

    def open_writers(self) -> Mapping[Hashable, OpenLanes]:
        return self.writers

    def end_writer(self, writer: Hashable) -> None:
        """Closes the writer's open paths by bootstrap, or drops them if they have no values."""
        if lanes := self.writers.pop(writer, None):
            parcel = self._close_paths(lanes, cut=True)
            if self._has_values:
                self._make_ready(parcel)
            else:
                self._drop(parcel, "writer_lost")

    def pass_over(self, writer: Hashable, chunk: Chunk) -> None:
        super().pass_over(writer, chunk)
        self.inserted += chunk.steps
        self.dropped["server_lost"] += chunk.steps

    def allowance(self, lanes: int, wanted: int, demand: Demand, ahead: bool) -> int:
        return credit.allowance(
            self.settings,
            demand,
            lanes=lanes,
            wanted=wanted,
            ahead=ahead,
            held=self.held - self._steps_in_doubt,
            ready_size=self._ready_size,
        )

    # Serving

    def check_request(self, request: Request) -> None:
        size, length = request.size, request.length
        if request.shares is not None or request.beta is not None or request.transitions:
            raise ConfigError(
                f'table "{self.name}" serves paths: transitions, shares and beta are for windows'
            )
        if (steps := max(size or 0, length or 0)) > self.settings.capacity:
            raise ConfigError(
                f'a batch of {steps} steps cannot come from table "{self.name}", '
                f"whose capacity is {self.settings.capacity}"
            )
        if size and length and size % length:
            raise ConfigError(f"size {size} is not a whole number of sequences of length {length}")
        super().check_request(request)

    def reserve(self, request: Request) -> PathReservation | None:
        if self.ready.steps == 0:
            return None
        bounds = None
        steps = size = request.size or self.ready.steps
        if request.length:
            if (bounds := self._first_sequences(request.size, request.length)) is None:
                return None
            steps = int(bounds[-1])
            size = (len(bounds) - 1) * request.length
        elif steps > self.ready.steps:
            return None
        self.reserved += steps
        return PathReservation.of(self.ready.take(steps), size, bounds)

    def gather(self, reservation: PathReservation, request: Request) -> FlatBatch:
        assert self.spec
        slots = reservation.padded_slots()
        steps = self.steps.take(slots)
        names = ["advantage", "returns", "mask", "version"]
        if request.length:
            names.append("first")
        info = {name: steps[name].copy() for name in names}
        mask = info["mask"]
        if self.settings.normalize and mask.any():
            unmasked = info["advantage"][mask].astype(np.float64)
            info["advantage"][mask] = (unmasked - unmasked.mean()) / max(unmasked.std(), 1e-8)
        return FlatBatch(
            columns=self.storage.get(slots, self.spec.select(request.fields, self.name)),
            state=self.storage.get_state(slots[0]) if request.length else {},
            info={(name,): array for name, array in info.items()},
        )

    def consume(self, reservation: PathReservation) -> None:
        slots = reservation.slots
        self._last_lag = mean_lag(self.version, self.steps["version"][slots])
        self.storage.free(slots)
        self.reserved -= reservation.steps
        self.sampled += reservation.steps

    def release(self, reservation: PathReservation) -> None:
        self.reserved -= reservation.steps
        for parcel in reservation.parcels:
            self._make_ready(parcel)

    def drop(self, reservation: PathReservation, reason: str) -> None:
        self.reserved -= reservation.steps
        for parcel in reservation.parcels:
            self._drop(parcel, reason)

    def shortage(self, request: Request) -> Shortage:
        if request.size and request.length:
            wanted = f"{request.size // request.length} sequences"
        else:
            wanted = f"{request.size} steps" if request.size else "a closed path"
        return Shortage(
            f'table "{self.name}" is waiting for {wanted}; it has {self.ready.steps} steps ready '
            f"and {self.open} in open paths, and has dropped {self.dropped['stale']} as stale"
        )

    # As one of several shards

    def stock(self, request: Request) -> dict[str, Any]:
        enough = (request.size or 1) * (MAX_PREFETCH + 1)
        return {"spare": self._ready_size(request, enough) // (request.length or 1)}

    def reserve_part(self, request: Request, order: Order) -> PathReservation | None:
        if not (count := sum(order.counts)):
            return PathReservation.of([], size=0)
        return self.reserve(replace(request, size=request.size and count * (request.length or 1)))

    # Policy lag

    def check_policy(self, policy: str) -> None:
        if self.settings.max_lag is not None and self.settings.policy != policy:
            raise ConfigError(
                f'table "{self.name}" counts lag in versions of policy '
                f'"{self.settings.policy}", but this writer follows "{policy}"'
            )

    def check_version(self, version: int | None, highest_of: Callable[[str], int]) -> None:
        policy = self.settings.policy
        # Before the first publish, `note_version` is left to judge.
        if self.settings.max_lag is not None and 0 < highest_of(policy) < (version or 0):
            refuse(
                f'this chunk has version {version}, but policy "{policy}" has only reached '
                f'{highest_of(policy)}, so table "{self.name}" could not keep to its max_lag: '
                "give the version that publish, watch or next_policy returned"
            )

    def note_version(self, policy: str, version: int) -> None:
        if policy != self.settings.policy:
            return
        self.version = version
        if self.settings.max_lag is None:
            return
        if self._highest_written_version > version and not self._has_warned_of_versions:
            self._has_warned_of_versions = True
            log.warning(
                'table "%s" has had steps of version %d, but its policy is only at version %d, '
                "so max_lag does not hold for them: write steps with the version that acted",
                self.name,
                self._highest_written_version,
                version,
            )
        for parcel in self.ready.remove(lambda each: self.is_stale(each.version)):
            self._drop(parcel, "stale")

    def is_stale(self, version: int | None, after_publishes: int = 0) -> bool:
        max_lag = self.settings.max_lag
        if version is None or max_lag is None:
            return False
        return self.version + after_publishes - version > max_lag

    def lowest_rank(self) -> int | None:
        return self.ready.parcels[0].rank if self.ready.parcels else None

    # Snapshots

    def save(self, final: bool) -> Generator[Frame, None, None]:
        return saved.save(self, final)

    def restore(self, head: Frame, final: bool) -> Loader:
        return saved.PathLoader(self, head, final)

    @property
    def _steps_in_doubt(self) -> int:
        return sum(each.steps for each in self.in_doubt.values())

    # Closing paths

    @property
    def _has_values(self) -> bool:
        return self.spec is not None and "value" in self.spec

    @property
    def _rule(self) -> scan.Rule:
        settings = self.settings
        # With values of zero and a lam of 1, the advantage is the reward-to-go.
        lam = settings.lam if self._has_values else 1.0
        return settings.gamma, lam, settings.returns == "monte_carlo"

    def _open_paths(self, lanes: OpenLanes, slots: Array, chunk: Chunk, version: int) -> None:
        """Chains a chunk's steps onto the open paths of their lanes."""
        self.open += chunk.steps
        if len(self.cells) <= self.open:
            self.cells = grown(self.cells, self.open + self.open // 4 + 1)
        scan.link(self.steps, self.cells, lanes.records, slots, scan.inputs(chunk), version)

    def _close_paths(self, lanes: OpenLanes, cut: bool) -> Parcel:
        """Computes the advantages of the episodes that have ended, or with `cut` of all steps."""
        slots = scan.close(self.steps, self.cells, lanes.records, cut, self._rule, self.serial)
        self.open -= len(slots)
        return self._parcel_of(lanes, slots)

    def _parcel_of(self, lanes: OpenLanes, slots: Array) -> Parcel:
        """Gives steps that have just closed their place in the order of serving."""
        serial = self.serial
        self.serial += len(slots) + lanes.count
        # Under a lag limit, what an older policy made goes first, or it would go stale in line.
        rank = 0
        if self.settings.max_lag is not None:
            rank = self.version if lanes.version is None else lanes.version
        return Parcel(rank=rank, place=serial, version=lanes.version, slots=slots)

    def _make_ready(self, parcel: Parcel) -> None:
        if self.is_stale(parcel.version):
            self._drop(parcel, "stale")
        elif len(parcel.slots):
            self.ready.add(parcel)

    def _drop(self, parcel: Parcel, reason: str) -> None:
        self.storage.free(parcel.slots)
        # The mapping is replaced, and not changed, because other threads read it.
        self.dropped = self.dropped | {reason: self.dropped.get(reason, 0) + len(parcel.slots)}

    # Cutting sequences

    def _ready_size(self, request: Request, enough: int) -> int:
        """Returns how much of such batches the ready steps fill. It is exact below `enough`."""
        if request.length is None:
            return self.ready.steps
        _, bounds = self._cut(request.length, enough)
        return (len(bounds) - 1) * request.length

    def _first_sequences(self, size: int | None, length: int) -> Array | None:
        """Returns the bounds of a batch's sequences, or None if too few are ready."""
        slots, bounds = self._cut(length, size or self.ready.steps)
        if size and len(bounds) > size // length:
            return bounds[: size // length + 1]
        if bounds[-1] < len(slots):
            raise MillpondError(
                f'table "{self.name}" cannot cut sequences of length {length}: it has recurrent '
                "state only from the start of each chunk, so length must be at least a chunk's"
            )
        return None if size else bounds

    def _cut(self, length: int, steps: int) -> tuple[Array, Array]:
        """Returns the slots of the first ready steps, and the bounds of sequences among them."""
        # One step more than is needed shows whether the last sequence may end there.
        slots = self.ready.peek(steps + 1)
        may_start = np.ones(len(slots), bool)
        if self.spec and self.spec.state:
            may_start = self.steps["first"][slots] | self.storage.has_state(slots)
        return slots, scan.cut_sequences(self.steps["serial"][slots], may_start, length)
