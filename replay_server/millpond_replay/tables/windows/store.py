"""What a window table takes, and what it may serve and when."""

import logging
import math
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.batch import FlatBatch, split_bounds
from millpond_core.data.chunk import Chunk
from millpond_core.data.field_update import FieldUpdate
from millpond_core.data.spec import Spec, refuse
from millpond_core.data.tree import KeyPath, dotted
from millpond_core.errors import ChunkError, ConfigError, MillpondError, refuse_config
from millpond_core.system.activity import busy
from millpond_core.system.interrupts import Uninterrupted
from millpond_core.system.limits import check_size
from millpond_core.system.shard import Shard
from millpond_replay.tables.draw_store import EPOCHS
from millpond_replay.tables.frames import Frame, Loader
from millpond_replay.tables.requests import Demand, Order, Request, Reservation, Shortage
from millpond_replay.tables.rows import fast_copy, next_field
from millpond_replay.tables.rows.stacking import find_stacks, possible_stacks, saved_bytes
from millpond_replay.tables.scorers.base import Scorer, make_scorer, marks_of
from millpond_replay.tables.scorers.settings import EVENT, RING
from millpond_replay.tables.windows import index, lanes, links, ring, saved, sum_tree, tails
from millpond_replay.tables.windows.contents import Contents
from millpond_replay.tables.windows.crowding import Crowding
from millpond_replay.tables.windows.dataset import Dataset, UnevenError
from millpond_replay.tables.windows.inventory import WindowInventory
from millpond_replay.tables.windows.part import STEP_INFO, STEP_INFO_BYTES, Part, uniform_info
from millpond_replay.tables.windows.reading import Reading
from millpond_replay.tables.windows.settings import WindowSettings, check_shares

log = logging.getLogger("millpond")

_INFO_BYTES = 32  # This allows for a window's key, source, priority, probability and weight.


@dataclass(frozen=True, kw_only=True)
class WindowReservation(Reservation):
    """Draws that the limiter has allowed. `counts` has how many come from each source."""

    counts: dict[str, int]

    def split(self, shares: Sequence[int]) -> list[Reservation]:
        # Windows are dealt out at random, so only the sum of the parts' counts is exact.
        sources = [source for source, count in self.counts.items() for _ in range(count)]
        return [
            WindowReservation(size=end - start, counts=Counter(sources[start:end]))
            for start, end in pairwise(split_bounds(self.size, shares))
        ]


class WindowStore(WindowInventory):
    """Decides what is stored and drawn, and leaves the storing and drawing to its `Contents`."""

    def __init__(
        self,
        name: str,
        settings: WindowSettings,
        spec: Spec | None = None,
        scorer: Scorer | None = None,
    ) -> None:
        self._scorer = make_scorer(settings.scorer) if settings.scorer else scorer
        super().__init__(name, settings, spec, marks_of(self._scorer) if self._scorer else None)
        if settings.archive_capacity < len(self._marks):
            raise ConfigError(f'table "{name}" has too small an archive_capacity for its marks')
        self._shares = self._default_shares() if settings.shares is None else settings.shares
        check_shares(self._shares, name, self.sources)
        self._crowding = Crowding(name, settings)
        self._loaded_steps = 0
        self._shard = Shard()
        # `check` makes these for a first chunk, which another table may yet refuse.
        self._trial_contents: Contents | None = None
        if spec and spec.state and settings.stride != "chunk":
            log.warning(
                'table "%s" has a state_spec, so its writers must give state, but it keeps none: '
                'set stride = "chunk" to get it back as info.state, or leave state_spec out',
                name,
            )
        if spec:
            self.stacks = possible_stacks(spec)
            self.adopt(spec, lambda _: 0.0)
            if self.packed or self.stacks:
                # The table might fit. A first chunk will show how small its steps really are.
                self.stacks = {}
                self.contents = None
                self.packed = None
        for module in (fast_copy, next_field, index, lanes, links, ring, sum_tree, tails):
            module.compile_now()

    # Writing

    def check(self, writer: Hashable, chunk: Chunk) -> None:
        if (
            self.dataset_spaces
            and self.spec
            and "raw_reward" in self.spec
            and "raw_reward" not in chunk
        ):
            refuse(
                f'table "{self.name}" has the field "raw_reward" from its dataset: write that too, '
                "or give the table a spec without it"
            )
        super().check(writer, chunk)
        is_new = writer not in self.open_writers()
        if is_new and (objection := self._crowding.objection(chunk.lanes, expected={})):
            refuse(objection)
        if self.contents or (self._trial_contents and self._trial_contents.spec == chunk.spec):
            return
        self._trial_contents = None  # This frees its memory budget for the next trial.
        self.stacks = find_stacks(chunk)
        try:
            self._trial_contents = self._new_contents(chunk.spec, chunk.probe)
        except ConfigError as error:
            refuse(str(error).removesuffix("."))

    def has_room(self, chunk: Chunk, stalled: bool) -> bool:
        return self._admits(promised=0)

    def lack_of_room(self) -> str:
        return f'table "{self.name}" is waiting for {self.limiter.holding_writers_for()}'

    def insert(self, writer: Hashable, chunk: Chunk) -> None:
        if self._trial_contents:
            self._use(self._trial_contents)
            self._trial_contents = None
        assert self.contents
        self.limiter.added += self.contents.insert(writer, chunk)
        self.inserted += chunk.steps
        self._crowding.note_writer(writer, self.contents.ring.writers[writer], self.inserted)
        self._crowding.note_ready(self.contents.index.ready, self.held)

    def ensure_loaded(self) -> None:
        if self.settings.load is None or self.inserted:
            return
        key = f"tables.{self.name}.load"
        try:
            with busy(f'loading the dataset of table "{self.name}"'):
                self._load(Dataset(self.settings.load, self._shard))
        except BaseException as error:
            self._forget_all()
            if isinstance(error, ChunkError | ConfigError | OSError):
                raise ConfigError(f"{key}: {error}") from None
            raise
        log.info('loaded %s steps into table "%s"', f"{self.inserted:,}", self.name)

    def clear(self) -> None:
        if self.ring_copy:
            self.ring_copy.reason_to_give_up = f'table "{self.name}" was cleared meanwhile'
        if self.contents:
            self.contents.clear()
        self.limiter.restart()

    def adopt(self, spec: Spec, ratio_of: Callable[[KeyPath], float]) -> None:
        self._use(self.contents or self._new_contents(spec, ratio_of))

    def open_writers(self) -> Mapping[Hashable, lanes.Lanes]:
        return self.contents.ring.writers if self.contents else {}

    def end_writer(self, writer: Hashable) -> None:
        if self.contents and writer in self.contents.ring.writers:
            self.limiter.added += self.contents.end_writer(writer)
            self._crowding.forget(writer)

    def objection_to(self, writer: str, lanes: int, expected: Mapping[str, int]) -> str | None:
        # Waiting would not help a writer that is too wide alone, so its first chunk is refused.
        is_too_wide = (self.settings.window - 1) * lanes >= self.settings.capacity
        if is_too_wide or writer in self.open_writers():
            return None
        return self._crowding.objection(lanes, expected)

    def allowance(self, lanes: int, wanted: int, demand: Demand, ahead: bool) -> int:
        if not self._admits(demand.promised):
            return 0
        return super().allowance(lanes, wanted, demand, ahead)

    # Serving

    def check_request(self, request: Request) -> None:
        if request.size is None or request.length:
            raise ConfigError(
                f'table "{self.name}" serves windows: give their number as size, and no length'
            )
        if request.beta is not None and not (request.beta >= 0 and math.isfinite(request.beta)):
            raise ConfigError(f"beta must be a number from 0 up, not {request.beta}")
        if request.shares is not None:
            check_shares(request.shares, self.name, self.sources)
        self.settings.check_batch(request.size, self.name)
        if self.contents:
            self._fields_for(request)
        else:
            super().check_request(request)
        self.limiter.expect(request.size)

    def reserve(self, request: Request) -> WindowReservation | None:
        assert request.size
        if not self.limiter.allows(request.size):
            return None
        counts = self._counts(request)
        if counts[RING] and not self._has_mass:
            return None
        self.limiter.drawn += request.size
        return WindowReservation(size=request.size, counts=counts)

    def gather(self, reservation: WindowReservation, request: Request) -> FlatBatch:
        assert self.contents
        beta = self.settings.beta if request.beta is None else request.beta
        reading = Reading(self._fields_for(request))
        if request.transitions:
            reading = Reading.of_transitions(
                reading.paths, self.contents.spec, self.settings.history
            )
        return self._joined(self.contents.draw(reservation.counts, reading, beta))

    def consume(self, reservation: WindowReservation) -> None:
        for source, count in reservation.counts.items():
            self.served[source] += count

    def release(self, reservation: WindowReservation) -> None:
        self.limiter.drawn -= reservation.size

    def shortage(self, request: Request) -> Shortage | None:
        assert request.size
        waiting = f'table "{self.name}" is waiting for'
        if reason := self.limiter.waiting_for(request.size):
            if self.held and not self.limiter.added and self.settings.episode_ends == "drop":
                reason += f", since no episode has had {self.settings.window} steps yet"
            return Shortage(f"{waiting} {reason}")
        if self._has_mass or not self._counts(request)[RING]:
            return None
        if self.contents and (ready := self.contents.index.ready):
            reason = f"{waiting} a priority above zero: its {ready} windows all have zero"
            return Shortage(reason, alarming=True)
        return Shortage(f"{waiting} a window to be ready")

    # As one of several shards

    def become(self, shard: Shard) -> None:
        self._shard = shard
        self.limiter.shards = shard.total
        self.limiter.owed_elsewhere = 0.0
        self.limiter.lacking_elsewhere = None
        self.keys.move_to(shard.number)
        # Shards have one seed, and must not all draw the same slots.
        self.generator.bit_generator.advance(shard.number << 96)  # type: ignore[attr-defined]

    def stock(self, request: Request) -> dict[str, Any]:
        return self.limiter.stock() | {
            "masses": list(self._masses().values()),
            "wanted": list(self._counts_by_share(request).values()),
            "highest": self.contents.index.highest if self.contents else 0.0,
        }

    def reserve_part(self, request: Request, order: Order) -> WindowReservation | None:
        if len(order.counts) != len(self.sources):
            raise MillpondError("a part needs a count for each source")
        masses, counts = self._masses(), dict(zip(self.sources, order.counts, strict=True))
        if any(count and not masses[source] for source, count in counts.items()):
            return None
        self.limiter.drawn += sum(order.counts)
        self.limiter.written_off += order.shift
        return WindowReservation(size=sum(order.counts), counts=counts)

    def note_elsewhere(self, spare: float, lacking: float, highest: float) -> None:
        self.limiter.owed_elsewhere = spare
        self.limiter.lacking_elsewhere = lacking
        if self.contents and highest > self.contents.index.highest:
            self.contents.index.raise_highest(highest)

    # Editing and listing

    def update_fields(self, update: FieldUpdate) -> int:
        stale = self.contents.update_fields(update) if self.contents else len(update.keys)
        self.field_updates += len(update.keys)
        self.stale_field_updates += stale
        return stale

    def episodes(self, fields: Sequence[str] | None) -> Iterator[FlatBatch]:
        paths = self.spec.select(fields, self.name) if self.spec else []
        return self.contents.episodes(paths) if self.contents else iter(())

    def update_priorities(self, keys: Array, priorities: Array) -> int:
        stale = self.contents.update_priorities(keys, priorities) if self.contents else len(keys)
        self.updates += len(keys)
        self.stale_updates += stale
        return stale

    def top_priorities(self, request: Request) -> FlatBatch:
        if self.contents is None:
            steps = {name: np.zeros((0, self.settings.length), t) for name, t in STEP_INFO.items()}
            return self._joined([Part({}, {}, uniform_info(steps, np.zeros(0, np.int64)))])
        slots = self.contents.index.top(request.size or 0)
        paths = self._fields_for(Request(len(slots) or None, fields=request.fields, shares={}))
        return self._joined([self.contents.from_ring(slots, Reading(paths))])

    # Snapshots

    def save(self, final: bool) -> Generator[Frame, None, None]:
        return saved.save(self)

    def prepare_to_restore(self) -> None:
        if self._loaded_steps and self.inserted == self._loaded_steps:
            self._forget_all()
        super().prepare_to_restore()

    def restore(self, head: Frame, final: bool) -> Loader:
        return saved.WindowLoader(self, head)

    def would_spoil_snapshot(self, chunk: Chunk, now: float) -> bool:
        oldest_after = self.inserted + chunk.steps - self.settings.capacity
        return self.ring_copy is not None and self.ring_copy.holds_back(oldest_after, now)

    def begin_epoch(self, epoch: int) -> None:
        # Each table shifts the epochs in its own way, so that another's keys are stale here.
        shifted = (epoch - 1 + zlib.crc32(self.name.encode())) % (EPOCHS - 1) + 1
        self.keys.begin(shifted, self.inserted, self._shard.number)
        for writer, restored in self.open_writers().items():
            self._crowding.note_writer(writer, restored, self.inserted)

    # Helpers

    def _load(self, dataset: Dataset) -> None:
        if dataset.steps == 0 and self._shard.number == 0:
            raise ConfigError("the dataset has no steps")
        if dataset.steps > self.settings.capacity:
            raise ConfigError(
                f"the dataset has {dataset.steps:,} steps, but the capacity is "
                f"{self.settings.capacity:,}: raise it"
            )
        declared = self.spec
        try:
            self._insert_episodes(dataset)
        except UnevenError:  # This is rare, so most datasets are read only once.
            self._forget_all()
            self.spec = declared
            dataset.survey()
            self._insert_episodes(dataset)
        self.limiter.write_off()
        self.dataset_spaces = dataset.spaces
        self._loaded_steps = self.inserted

    def _insert_episodes(self, dataset: Dataset) -> None:
        writer = object()
        for chunk in dataset.chunks(self.spec):
            with Uninterrupted():  # A load can be long, so Ctrl-C ends it between chunks.
                self.check(writer, chunk)
                self.insert(writer, chunk)
                if not chunk.ended[-1, 0]:
                    self.end_writer(writer)
        self.end_writer(writer)

    def _forget_all(self) -> None:
        """Undoes a load, or the start of one."""
        for writer in list(self.open_writers()):
            self._crowding.forget(writer)
        self.contents = None
        self.packed = None
        self.inserted = 0
        self._loaded_steps = 0
        self.limiter.restart()

    def _default_shares(self) -> dict[str, float]:
        if not self._scorer:
            return {}
        return {EVENT: 1 / 4} | {mark: 1 / 4 / len(self._marks) for mark in self._marks}

    def _full_bytes(self, spec: Spec) -> int:
        archived = spec.select(self.settings.archive_fields, self.name) if self._marks else []
        window_bytes = self.settings.length * spec.bytes_of(archived)
        ring_bytes = super()._full_bytes(spec) - self.settings.capacity * saved_bytes(
            spec, self.stacks
        )
        return ring_bytes + self.settings.archive_capacity * window_bytes

    def _new_contents(self, spec: Spec, ratio_of: Callable[[KeyPath], float]) -> Contents:
        return Contents(
            self.name,
            self.settings,
            spec,
            backing=self._backing(spec, ratio_of),
            stacks=self.stacks,
            scorer=self._scorer,
            keys=self.keys,
            generator=self.generator,
        )

    def _use(self, contents: Contents) -> None:
        self.contents = contents
        self.spec = contents.spec
        self.packed = contents.backing.packed

    @property
    def _has_mass(self) -> bool:
        """Whether the ring has a window with a priority above zero."""
        return self.contents is not None and self.contents.index.masses.total > 0

    def _admits(self, promised: int) -> bool:
        # Writers never wait for a sampler that has nothing to draw.
        return not self._has_mass or self.limiter.admits(promised)

    def _masses(self) -> dict[str, float]:
        """Returns the ring's priority mass, and how many windows each other source has."""
        if not (contents := self.contents):
            return dict.fromkeys(self.sources, 0.0)
        masses: dict[str, float] = {mark: each.held for mark, each in contents.archives.items()}
        masses |= {RING: float(contents.index.masses.total), EVENT: contents.index.ready}
        return {source: masses[source] for source in self.sources}

    def _counts_by_share(self, request: Request) -> dict[str, int]:
        shares = self._shares if request.shares is None else request.shares
        size = request.size or 0
        # The margin keeps 0.29 * 100, which is 28.999..., from rounding down.
        return {source: int(size * shares.get(source, 0) + 1e-9) for source in self.sources}

    def _counts(self, request: Request) -> dict[str, int]:
        """Returns a batch's windows by source. The ring makes up for each source that is empty."""
        if not self._scorer:
            return {RING: request.size or 0}
        masses = self._masses()
        wanted = self._counts_by_share(request)
        counts = {source: count if masses[source] else 0 for source, count in wanted.items()}
        return counts | {RING: (request.size or 0) - sum(counts.values())}

    def _fields_for(self, request: Request) -> list[KeyPath]:
        """Returns the fields of such a batch, after checking that it can have them."""
        assert self.contents
        spec = self.contents.spec
        paths = spec.select(request.fields, self.name)
        if self._marks and any(self._counts_by_share(request)[mark] for mark in self._marks):
            self._check_archived(paths)
        step_bytes = STEP_INFO_BYTES + spec.bytes_of(paths)
        window_bytes = _INFO_BYTES + self.settings.length * step_bytes
        check_size((request.size or 0) * window_bytes, refuse_config)
        return paths

    def _check_archived(self, paths: list[KeyPath]) -> None:
        assert self.contents
        if lacking := [dotted(path) for path in paths if path not in self.contents.archived]:
            raise ConfigError(
                f'the archives of table "{self.name}" do not keep {", ".join(lacking)}: ask only '
                "for its archive_fields, or give the archives no share"
            )

    def _joined(self, parts: list[Part]) -> FlatBatch:
        columns, state, info = Part.joined(parts)
        info_by_path: dict[KeyPath, Array] = {(name,): each for name, each in info.items()}
        return FlatBatch(columns, state, info_by_path, self.sources)
