"""A window table's data, which exists once its spec is known: it stores, scores and draws."""

import gc
import logging
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch

from millpond_core.arrays import Array
from millpond_core.chunk import Chunk
from millpond_core.columns import Column, as_tensors
from millpond_core.errors import ConfigError
from millpond_core.spec import Spec
from millpond_core.transfer import download
from millpond_core.tree import Path
from millpond_replay.rows.base import Backing
from millpond_replay.scorers.base import Scorer, run_scorer, try_scorer
from millpond_replay.settings import EVENT, RING, WindowSettings
from millpond_replay.windows import memory
from millpond_replay.windows.archive import Archive
from millpond_replay.windows.index import Index
from millpond_replay.windows.keys import Keys
from millpond_replay.windows.ring import Ring

log = logging.getLogger("millpond")
SCORED_BYTES = 16 << 20
"""Windows are scored about this many bytes at a time."""

Part = tuple[dict[Path, Column], dict[str, Array]]
"""Some of a batch's windows: their columns and their info."""


class Contents:
    def __init__(
        self,
        name: str,
        settings: WindowSettings,
        spec: Spec,
        backing: Backing,
        scorer: Scorer | None,
        keys: Keys,
        generator: np.random.Generator,
    ) -> None:
        """Raises a `ConfigError`, having taken no memory, if the table cannot have this spec."""
        self.unscored = 0
        self._name, self._settings, self._scorer = name, settings, scorer
        self._keys, self._generator, self.backing = keys, generator, backing
        capacity, window, marks = settings.capacity, settings.window, scorer.marks if scorer else ()
        self.archived = spec.select(settings.archive_fields, name)
        self._scored = spec.select(scorer.reads if scorer else (), name)
        if scorer:
            try_scorer(scorer, {p: spec.fields[p] for p in self._scored}, window, backing.device)
        self._slab = max(SCORED_BYTES // (window * spec.step_bytes), 1)

        kept = {path: spec.fields[path] for path in self.archived}
        each = settings.archive_capacity // max(len(marks), 1)
        index = capacity * (Ring.index_bytes(spec) + Index.bytes_a_step(scorer is not None))
        ring = capacity * backing.step_bytes(Ring.dense(spec))
        archived = len(marks) * each
        if backing.device.type == "cpu":
            self._claim(
                backing.device,
                ring + index,
                archived * (8 + window * (1 + backing.step_bytes(kept))),
            )
        else:
            self._claim(backing.device, ring, archived * window * backing.step_bytes(kept))
            self._claim(torch.device("cpu"), index, archived * (8 + window))
        self.marked = dict.fromkeys(marks, 0)
        self.ring = Ring(spec, capacity, window, backing)
        self.index = Index(capacity, settings.alpha, scorer is not None)
        self.archives = {mark: Archive(kept, window, each, backing) for mark in marks}

    def insert(self, writer: Hashable, chunk: Chunk) -> int:
        """Returns how many windows became ready, as `end_writer` does."""
        return self._admit(*self.ring.append(writer, chunk.packed_as(self.backing.packed)))

    def end_writer(self, writer: Hashable) -> int:
        return self._admit(np.empty(0, np.int64), self.ring.end_writer(writer))

    def update(self, keys: Array, priorities: Array) -> int:
        """Returns how many were of windows that have gone."""
        numbers = self._keys.numbers(keys)
        slots = self.ring.slots(numbers)
        here = (numbers >= self.ring.oldest) & (numbers < self.ring.head)
        here &= self.index.is_ready(slots)
        self.index.update(slots[here], priorities[here])
        return len(keys) - int(here.sum())

    def draw(self, counts: Mapping[str, int], paths: Sequence[Path], beta: float) -> list[Part]:
        """`counts` has every source, in the order that `info.source` counts them."""
        parts = []
        for number, (source, count) in enumerate(counts.items()):
            if count == 0:
                continue
            if source == RING:
                slots = self.index.masses.draw(count, self._generator)
                columns, info = self.listed(slots, paths)
                mass = self.index.masses.leaves[slots].astype(np.float64)
                info["weight"][:] = (mass / mass.min()) ** -beta  # N cancels
            elif source == EVENT:
                columns, info = self.listed(self.index.draw_events(count, self._generator), paths)
                info["probability"].fill(1 / self.index.ready)
            else:
                archive = self.archives[source]
                columns, mask, key = archive.draw(count, paths, self._generator)
                info = plain_info(mask, key)
                info["probability"].fill(1 / archive.held)
            info["source"].fill(number)
            parts.append((columns, info))
        return parts

    def listed(self, slots: Array, paths: Sequence[Path]) -> Part:
        columns, mask = self.ring.gather(slots, paths)
        info, masses = plain_info(mask, self._keys.of(self.ring.numbers(slots))), self.index.masses
        info["priority"] = self.index.priorities[slots]
        info["probability"][:] = masses.leaves[slots] / np.float64(masses.total or 1)
        return columns, info

    def _admit(self, gone: Array, ready: Array) -> int:
        self.index.replace(gone, ready)
        if self._scorer and len(ready):
            for start in range(0, len(ready), self._slab):
                self._score(self._scorer, ready[start : start + self._slab])
        self.backing.flush()
        return len(ready)

    def _score(self, scorer: Scorer, slots: Array) -> None:
        try:
            columns, mask = self.ring.gather(slots, self._scored)
            tensors = as_tensors({**columns, (): mask}, self.backing.device)
            ranked, flags = run_scorer(scorer, {p: tensors[p] for p in columns}, tensors[()])
            rank, *marks = download([ranked, *(flags[mark] for mark in self.archives)])
        except Exception:
            # The steps are stored by now, and may be in other tables too.
            if not self.unscored:
                log.exception('the scorer of table "%s" failed; more are only counted', self._name)
            self.unscored += len(slots)
            self.index.ranks[slots] = 0
            return
        self.index.ranks[slots] = rank
        for (mark, archive), marked in zip(self.archives.items(), marks, strict=True):
            self.marked[mark] += int(marked.sum())
            chance = self._generator.random(len(slots))
            kept = slots[marked & (chance < self._settings.keep_prob)][-archive.capacity :]
            if len(kept):
                keys = self._keys.of(self.ring.numbers(kept))
                archive.add(*self.ring.gather(kept, self.archived), keys)

    def _claim(self, device: torch.device, ring: int, archives: int) -> None:
        needed = ring + archives
        if needed > memory.room(device):
            gc.collect()  # a table that nobody holds any more may still be counted
        if needed > (room := memory.room(device)):
            cure = "lower its capacity"
            if archives:
                cure += f", or cut the archives' {archives:,} by archive_capacity or archive_fields"
            raise ConfigError(
                f'table "{self._name}" needs {needed:,} bytes ({needed / 2**30:,.1f} GiB), '
                f"but {device} has {room:,} for it: {cure}"
            )
        if self._settings.capacity >= 2**31:
            raise ConfigError(f'the capacity of table "{self._name}" must be below {2**31:,} steps')
        if device.type == "cpu":
            memory.claims[self] = needed


def plain_info(mask: Array, key: Array) -> dict[str, Array]:
    zeros = {name: np.zeros(len(key), np.float32) for name in ("priority", "probability")}
    ones, source = np.ones(len(key), np.float32), np.zeros(len(key), np.int64)
    return {"mask": mask, "key": key, "source": source, "weight": ones, **zeros}
