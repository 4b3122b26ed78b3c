"""A window table's data, which exists once its spec is known. It stores, scores and draws."""

import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
import torch

from millpond_core.data.arrays import Array
from millpond_core.data.batch import FlatBatch
from millpond_core.data.chunk import Chunk
from millpond_core.data.episodes import BEGINS
from millpond_core.data.field_update import FieldUpdate
from millpond_core.data.spec import Field, Spec
from millpond_core.data.tree import KeyPath, flatten
from millpond_core.errors import ConfigError
from millpond_core.tensors.convert import as_tensors
from millpond_core.tensors.transfer import download
from millpond_replay.tables import memory
from millpond_replay.tables.frames import rows_per_frame
from millpond_replay.tables.rows.base import Backing
from millpond_replay.tables.rows.next_field import dense_fields
from millpond_replay.tables.rows.stacking import Stacking, saved_bytes
from millpond_replay.tables.scorers.base import Scorer, run_scorer, try_scorer
from millpond_replay.tables.scorers.settings import EVENT, RING
from millpond_replay.tables.windows.archive import Archive
from millpond_replay.tables.windows.index import Index
from millpond_replay.tables.windows.keys import Keys
from millpond_replay.tables.windows.part import STEP_INFO_BYTES, Part
from millpond_replay.tables.windows.reading import Reading
from millpond_replay.tables.windows.ring import Ring
from millpond_replay.tables.windows.settings import WindowSettings

log = logging.getLogger("millpond")
_SCORED_BYTES = 16 << 20  # Windows are scored about this many bytes at a time.


class Contents:
    """The ring of steps, the index of its windows, and an archive for each of the scorer's marks.

    If the table cannot have this spec, making one raises `ConfigError` and takes no memory.

    Attributes:
        archived: The fields that the archives keep.
        marked: How many windows have had each mark.
        unscored: How many windows the scorer has failed on.
    """

    def __init__(
        self,
        name: str,
        settings: WindowSettings,
        spec: Spec,
        *,
        backing: Backing,
        stacks: Mapping[KeyPath, Stacking],
        scorer: Scorer | None,
        keys: Keys,
        generator: np.random.Generator,
    ) -> None:
        self.spec = spec
        self.backing = backing
        self._stacks = stacks if backing.shares_frames else {}
        self._name = name
        self._settings = settings
        self._scorer = scorer
        self._keys = keys
        self._generator = generator
        self.archived = spec.select(settings.archive_fields, name)
        self._scored = spec.select(scorer.reads if scorer else (), name)
        window = settings.window
        if scorer:
            try_scorer(scorer, {p: spec.fields[p] for p in self._scored}, window, backing.device)
        self._scored_at_once = max(_SCORED_BYTES // (settings.length * spec.step_bytes), 1)

        marks = scorer.marks if scorer else ()
        archived_fields = {path: spec.fields[path] for path in self.archived}
        archive_capacity = settings.archive_capacity // max(len(marks), 1)
        self._budget_memory(archived_fields, len(marks) * archive_capacity)
        self.ring = Ring(spec, settings, backing, self._stacks)
        self.index = Index(settings.capacity, settings.alpha, ranked=scorer is not None)
        state = spec.state if self.ring.states else {}
        self.archives = {
            mark: Archive(archived_fields, state, settings.length, archive_capacity, backing)
            for mark in marks
        }
        self.marked = dict.fromkeys(marks, 0)
        self.unscored = 0
        self._raw_archived_bytes = settings.length * backing.raw_bytes(archived_fields)
        self._may_warn_of_long_episodes = settings.stride == "episode"

    def stored_bytes(self, held: int) -> int:
        """Returns about what the archives take, with this many steps in the ring."""
        archived = sum(archive.held for archive in self.archives.values())
        raw = self.ring.raw_bytes(held) + archived * self._raw_archived_bytes
        states = self.ring.states.stored_bytes if self.ring.states else 0
        return raw + states + self.backing.block_bytes

    def insert(self, writer: Hashable, chunk: Chunk) -> int:
        """Stores a chunk, and returns how many windows became ready."""
        added = self.ring.append(writer, self.backing.storable(chunk))
        given = None if chunk.priority is None else chunk.priority[chunk.real]
        self.index.note_given(added.slots, given)
        if self._may_warn_of_long_episodes and added.longest_episode > self._settings.window:
            self._may_warn_of_long_episodes = False
            log.warning(
                'table "%s" has an episode of more than its window of %d steps, and the later '
                "steps are never drawn: raise window to the longest episode",
                self._name,
                self._settings.window,
            )
        return self._make_ready(overwritten=added.slots, ready=added.ready)

    def end_writer(self, writer: Hashable) -> int:
        """Cuts the writer's unfinished windows short, and returns how many there were."""
        return self._make_ready(np.empty(0, np.int64), self.ring.end_writer(writer))

    def update_priorities(self, keys: Array, priorities: Array) -> int:
        """Returns how many of the keys were of windows that have gone."""
        slots, held = self._find(keys)
        self.index.update(slots, priorities[held])
        return len(keys) - len(slots)

    def update_fields(self, update: FieldUpdate) -> int:
        """Returns how many of the keys were of windows that have gone."""
        keys, columns = update.fitted_to(self.spec, self._settings.window, self._name)
        slots, held = self._find(keys)
        if len(slots):
            self.ring.overwrite(slots, {path: each[held] for path, each in columns.items()})
            self.backing.flush()
        return len(keys) - len(slots)

    def clear(self) -> None:
        held = self.ring.held_slots()
        self.index.replace(gone=held, ready=held[:0])
        self.ring.clear()
        for archive in self.archives.values():
            archive.clear()

    def episodes(self, paths: Sequence[KeyPath]) -> Iterator[FlatBatch]:
        """Lists the steps that are held now, for `episodes_in`. The table may be used meanwhile."""
        slots, begins = self.ring.links.by_episode(self.ring.held_slots())
        numbers = self.ring.numbers(slots)
        size = rows_per_frame({path: self.spec.fields[path] for path in paths})

        def pieces() -> Iterator[FlatBatch]:
            for start in range(0, len(numbers), size):
                piece = np.arange(start, min(start + size, len(numbers)))
                is_gone = numbers[piece] < self.ring.oldest
                begins[np.minimum(piece[is_gone] + 1, len(numbers) - 1)] = True
                piece = piece[~is_gone]
                info = self.ring.step_info(slots[piece]) | {"key": self._keys.of(numbers[piece])}
                columns = self.ring.fields(slots[piece], paths)
                yield FlatBatch(columns, {}, flatten(info) | {BEGINS: begins[piece]})

        return pieces()

    def draw(self, counts: Mapping[str, int], reading: Reading, beta: float) -> list[Part]:
        """Draws from each source. `counts` has them all, in the order that `info.source` counts."""
        parts = []
        for number, (source, count) in enumerate(counts.items()):
            if count == 0:
                continue
            if source == RING:
                part = self.from_ring(self.index.masses.draw(count, self._generator), reading, beta)
            elif source == EVENT:
                part = self.from_ring(self.index.draw_events(count, self._generator), reading)
                part.info["probability"].fill(1 / self.index.ready)
            else:
                archive = self.archives[source]
                part = archive.draw(count, reading, self._generator)
                part.info["probability"].fill(1 / archive.held)
            part.info["source"].fill(number)
            parts.append(part)
        return parts

    def from_ring(self, slots: Array, reading: Reading, beta: float = 0.0) -> Part:
        """Gathers the windows that start at these slots, with their priorities and weights."""
        ring = self.ring
        steps = ring.window_slots(slots, self._settings.history)
        info = ring.step_info(steps) | self.index.describe(slots, beta)
        info["key"] = self._keys.of(ring.numbers(slots))
        info["source"] = np.zeros(len(slots), np.int64)
        columns = reading.gather(ring.fields, steps, info["mask"])
        return Part(columns, ring.states.get(slots) if ring.states else {}, info)

    def _find(self, keys: Array) -> tuple[Array, Array]:
        """Returns the slots of the windows that are still here, and a mask of their keys."""
        return self.index.find(self._keys.numbers(keys), self.ring.oldest, self.ring.head)

    def _make_ready(self, overwritten: Array, ready: Array) -> int:
        self.index.replace(overwritten, ready)
        if self._scorer:
            for start in range(0, len(ready), self._scored_at_once):
                self._score(self._scorer, ready[start : start + self._scored_at_once])
        self.backing.flush()
        return len(ready)

    def _score(self, scorer: Scorer, slots: Array) -> None:
        """Ranks the windows that start at these slots, and archives some of the marked ones."""
        try:
            steps = self.ring.window_slots(slots, history=0)
            columns = self.ring.fields(steps, self._scored)
            mask = self.ring.step_info(steps)["mask"]
            # The mask rides along under the empty key path, so that all is one copy to the device.
            tensors = as_tensors({**columns, (): mask}, self.backing.device)
            mask_tensor = tensors.pop(())
            rank_tensor, flags = run_scorer(scorer, tensors, mask_tensor)
            ranks, *marks = download([rank_tensor, *(flags[mark] for mark in self.archives)])
        except Exception:
            # It is too late to refuse the steps: they are stored, perhaps in other tables too.
            if not self.unscored:
                log.exception('the scorer of table "%s" failed; more are only counted', self._name)
            self.unscored += len(slots)
            self.index.ranks[slots] = 0
            return
        self.index.ranks[slots] = ranks
        for (mark, archive), marked in zip(self.archives.items(), marks, strict=True):
            self.marked[mark] += int(marked.sum())
            lucky = self._generator.random(len(slots)) < self._settings.keep_prob
            kept = slots[marked & lucky][-archive.capacity :]
            if len(kept):
                archive.add(self.from_ring(kept, Reading(self.archived)))

    def _budget_memory(self, archived_fields: Mapping[KeyPath, Field], archived: int) -> None:
        """Refuses a table that would not fit when it is full, with `archived` windows."""
        capacity, length = self._settings.capacity, self._settings.length
        ranked = self._scorer is not None
        whole_bytes = self.backing.step_bytes(dense_fields(self.spec))
        rows = memory.Need(
            ring=capacity * (whole_bytes - saved_bytes(self.spec, self._stacks)),
            archives=archived * length * self.backing.step_bytes(archived_fields),
        )
        # This part is always on the host. An archived window has a key, and info for each step.
        step_bytes = Ring.index_bytes(self.spec, self._settings, self._stacks)
        step_bytes += Index.bytes_per_step(ranked)
        index = memory.Need(
            ring=capacity * step_bytes,
            archives=archived * (8 + length * STEP_INFO_BYTES),
        )
        if self.backing.device.type == "cpu":
            both = memory.Need(rows.ring + index.ring, rows.archives + index.archives)
            needs = {self.backing.device: both}
        else:
            needs = {self.backing.device: rows, torch.device("cpu"): index}
        for device, need in needs.items():
            memory.check(self._name, device, need)
        if capacity >= 2**31:
            raise ConfigError(f'the capacity of table "{self._name}" must be below {2**31:,} steps')
        memory.budget_host(self, next(n for device, n in needs.items() if device.type == "cpu"))
