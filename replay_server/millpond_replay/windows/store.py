"""A window table: what it takes, what it may serve and when, and its counts."""

import math
import time
from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from millpond_core.arrays import Array
from millpond_core.batch import FlatBatch
from millpond_core.chunk import Chunk
from millpond_core.columns import joined
from millpond_core.errors import ConfigError
from millpond_core.limits import check_size
from millpond_core.spec import Spec, refuse
from millpond_core.tree import Path, dotted
from millpond_replay.rows import host
from millpond_replay.scorers.base import Scorer, marks_of
from millpond_replay.settings import EVENT, RING, WindowSettings, check_shares
from millpond_replay.store import Request, Store
from millpond_replay.windows import index, lanes, sum_tree
from millpond_replay.windows.contents import Contents, Part, plain_info
from millpond_replay.windows.keys import Keys
from millpond_replay.windows.limiter import Limiter

PIN_SECONDS = 5.0
"""A snapshot that has held writers back for this long without copying a step is given up."""


class Pin:
    """The first step that a snapshot has yet to copy."""

    def __init__(self, number: int) -> None:
        self.move(number)

    def move(self, number: int) -> None:
        self.number = number
        self.blocking_since: float | None = None


class WindowStore(Store):
    settings: WindowSettings

    def __init__(
        self, name: str, settings: WindowSettings, spec: Spec | None, scorer: Scorer | None
    ) -> None:
        super().__init__(name, settings, spec)
        self.marks = marks_of(scorer) if scorer else ()
        self.sources = (RING, EVENT, *self.marks) if scorer else (RING,)
        if settings.archive_capacity < len(self.marks):
            raise ConfigError(f'table "{name}" has too small an archive_capacity for its marks')
        usual = {EVENT: 1 / 4} | {mark: 1 / 4 / len(self.marks) for mark in self.marks}
        self._shares = usual if scorer else {}
        if settings.shares is not None:
            self._shares = check_shares(settings.shares, name, self.sources)
        self.keys, self.limiter = Keys(), Limiter(settings)
        self.served = dict.fromkeys(self.sources, 0)
        self.updates = self.stale_updates = 0
        self.pin: Pin | None = None
        self.generator = generator = np.random.default_rng(settings.seed)
        self._make = partial(
            Contents, name, settings, scorer=scorer, keys=self.keys, generator=generator
        )
        self.contents: Contents | None = None
        self._offered: tuple[Spec, Contents] | None = None  # for a first chunk that is not in yet
        if spec:
            self.adopt(spec, lambda _: 0.0)
            if self.packed:  # it might fit; a first chunk will show how well its fields compress
                self.contents = self.packed = None
        for module in (host, index, lanes, sum_tree):
            module.compile_now()

    @property
    def held(self) -> int:
        return min(self.inserted, self.settings.capacity)

    # Writing

    def check(self, writer: Hashable, chunk: Chunk) -> None:
        super().check(writer, chunk)
        capacity, window = self.settings.capacity, self.settings.window
        if (window - 1) * chunk.lanes >= capacity:
            refuse(
                f'{chunk.lanes} lanes would overwrite their windows in table "{self.name}" before '
                f"those had {window} steps: raise its capacity to {window * chunk.lanes} or more"
            )
        if self.contents is None and not (self._offered and self._offered[0] == chunk.spec):
            self._offered = None
            try:
                self._offered = (
                    chunk.spec,
                    self._make(chunk.spec, self._backing(chunk.spec, chunk.probe)),
                )
            except ConfigError as error:
                refuse(str(error).removesuffix("."))

    def has_room(self, promised: int = 0) -> bool:
        """Writers never wait for a sampler that has nothing to draw."""
        return not self._has_mass or self.limiter.admits(promised)

    def holds_back(self, chunk: Chunk) -> bool:
        pin, now = self.pin, time.monotonic()
        if pin is None or self.inserted + chunk.steps - self.settings.capacity <= pin.number:
            return False
        pin.blocking_since = pin.blocking_since or now
        if now > pin.blocking_since + PIN_SECONDS:
            self.pin = None
        return self.pin is not None

    def adopt(self, spec: Spec, share: Callable[[Path], float]) -> None:
        self.contents = self.contents or self._make(spec, self._backing(spec, share))
        self.spec, self.packed = spec, self.contents.backing.packed

    def open_writers(self) -> list[Hashable]:
        return list(self.contents.ring.writers) if self.contents else []

    def insert(self, writer: Hashable, chunk: Chunk) -> None:
        if self._offered:
            (self.spec, self.contents), self._offered = self._offered, None
            self.packed = self.contents.backing.packed
        assert self.contents
        self.limiter.added += self.contents.insert(writer, chunk)
        self.inserted += chunk.steps

    def end_writer(self, writer: Hashable) -> None:
        if self.contents and writer in self.contents.ring.writers:
            self.limiter.added += self.contents.end_writer(writer)

    def _lanes_of(self, writer: Hashable) -> int | None:
        found = self.contents.ring.writers.get(writer) if self.contents else None
        return found.count if found else None

    # Sampling

    def check_request(self, request: Request) -> None:
        table = f'table "{self.name}"'
        if request.size is None or request.length:
            raise ConfigError(f"{table} serves windows: give their number as size, and no length")
        if request.beta is not None and not (request.beta >= 0 and math.isfinite(request.beta)):
            raise ConfigError(f"beta must be a number from 0 up, not {request.beta}")
        if request.shares is not None:
            check_shares(request.shares, self.name, self.sources)
        self.settings.check_batch(request.size, self.name)
        if self.contents:
            self._paths(request)
        elif self.spec:
            self.spec.select(request.fields, self.name)
        self.limiter.expect(request.size)

    def can_draw(self, request: Request) -> bool:
        assert request.size
        return self.limiter.allows(request.size) and self.waiting_for(request) is None

    def waiting_for(self, request: Request) -> str | None:
        assert request.size
        ready = self.contents.index.ready if self.contents else 0
        reason = self.limiter.waiting_for(request.size)
        if reason is None and not self._has_mass and self._counts(request)[RING]:
            reason = f"a priority above zero: its {ready} windows all have zero"
            reason = reason if ready else "a window to be ready"
        return reason and f'table "{self.name}" is waiting for {reason}'

    def draw(self, request: Request) -> tuple[FlatBatch, dict[str, int]]:
        """A batch and its windows by source, for `consume` or `release`. `can_draw` holds."""
        assert self.contents
        counts = self._counts(request)
        beta = self.settings.beta if request.beta is None else request.beta
        batch = self._joined(self.contents.draw(counts, self._paths(request), beta))
        self.limiter.drawn += sum(counts.values())
        return batch, counts

    def consume(self, counts: dict[str, int]) -> None:
        for source, count in counts.items():
            self.served[source] += count

    def release(self, counts: dict[str, int]) -> None:
        self.limiter.drawn -= sum(counts.values())

    def update(self, keys: Array, priorities: Array) -> None:
        """They have passed `checked_update`."""
        self.stale_updates += self.contents.update(keys, priorities) if self.contents else len(keys)
        self.updates += len(keys)

    def top(self, request: Request) -> FlatBatch:
        if self.contents is None:
            mask = np.zeros((0, self.settings.window), bool)
            return self._joined([({}, plain_info(mask, np.zeros(0, np.int64)))])
        slots = self.contents.index.top(request.size or 0)
        paths = self._paths(Request(len(slots) or None, fields=request.fields, shares={}))
        return self._joined([self.contents.listed(slots, paths)])

    @property
    def _has_mass(self) -> bool:
        return self.contents is not None and self.contents.index.masses.total > 0

    def _wanted(self, request: Request) -> dict[str, int]:
        shares, size = self._shares if request.shares is None else request.shares, request.size or 0
        # The margin keeps 0.29 * 100, which is 28.999..., from rounding down.
        return {source: int(size * shares.get(source, 0) + 1e-9) for source in self.sources}

    def _counts(self, request: Request) -> dict[str, int]:
        counts, held = self._wanted(request), {}
        if self.contents:
            held = {mark: archive.held for mark, archive in self.contents.archives.items()}
            held[EVENT] = self.contents.index.ready
        counts = {source: count if held.get(source) else 0 for source, count in counts.items()}
        return counts | {RING: (request.size or 0) - sum(counts.values())}

    def _paths(self, request: Request) -> list[Path]:
        assert self.spec
        assert self.contents
        paths, wanted = self.spec.select(request.fields, self.name), self._wanted(request)
        lacking = [dotted(path) for path in paths if path not in self.contents.archived]
        if lacking and any(wanted[mark] for mark in self.marks):
            raise ConfigError(
                f'the archives of table "{self.name}" do not keep {", ".join(lacking)}: ask only '
                "for its archive_fields, or give the archives no share"
            )
        step_bytes = 1 + sum(self.spec.fields[path].nbytes for path in paths)
        check_size((request.size or 0) * (32 + self.settings.window * step_bytes))
        return paths

    def _joined(self, parts: list[Part]) -> FlatBatch:
        (columns, info), *more = parts
        if more:
            columns = {path: joined([each[path] for each, _ in parts]) for path in columns}
            info = {name: np.concatenate([each[name] for _, each in parts]) for name in info}
        return FlatBatch(columns, {}, {(name,): each for name, each in info.items()}, self.sources)
