"""Values that are stored only for the steps where the following step does not hold them.

Nearly every next_obs is the obs of the step after it, so this halves what observations take.
The later frames of a `Stack` follow the same rule.
"""

from abc import ABC, abstractmethod

import numpy as np

from millpond_core.data.arrays import Array, constant, frozen
from millpond_core.data.batch import Column
from millpond_core.data.chunk import Chunk, Sparse
from millpond_core.data.placed import Placed, assign, picked
from millpond_core.data.spec import Field, Spec
from millpond_core.data.tree import KeyPath
from millpond_core.tensors.kernel import kernel
from millpond_replay.tables.rows.base import PADDING, Backing, grown
from millpond_replay.tables.rows.pool import Pool


def dense_fields(spec: Spec) -> dict[KeyPath, Field]:
    """Returns the fields that are stored for every step, which are all but the next_X."""
    return {path: field for path, field in spec.fields.items() if path not in spec.pairs}


def is_followed(chunk: Chunk) -> Array:
    """Returns [T, B], true on each real step whose episode goes on in the chunk's next row."""
    followed = np.zeros(chunk.real.shape, bool)
    followed[:-1] = chunk.real[:-1] & chunk.real[1:] & ~chunk.ended[:-1]
    return followed


class Overlap(ABC):
    """A value of each step that is nearly always a part of the following step too.

    This holds it, by slot, for the steps where it is not. The table stores the rest, and knows
    which slot follows which. It must keep a step for as long as it holds the step before.

    Args:
        path: The key path of the field that the value belongs to.
        part: The dtype and shape of one part of a value. Each part can be read alone.
        parts: How many parts a value has.
        backing: Where the values go.
        capacity: The table's capacity in steps.
        slot_count: How many slots the table has so far.
    """

    def __init__(
        self,
        path: KeyPath,
        part: Field,
        parts: int,
        backing: Backing,
        capacity: int,
        slot_count: int,
    ) -> None:
        self.path = path
        self._parts = parts
        self._raw_part_bytes = backing.raw_bytes({path: part})
        self._pool = Pool({path: part}, backing, capacity * parts)
        # For each part of each slot, this has a row of the pool, or PADDING.
        self._own_rows = np.zeros(slot_count * parts, np.int32)

    @abstractmethod
    def pair_in(self, chunk: Chunk) -> tuple[Placed, Sparse]:
        """Returns what each step holds of the step before, and the values that differ from that.

        The first is [T, B, ...].
        """

    @property
    def peak_rows(self) -> int:
        """The most parts that it has held at once."""
        return self._pool.peak

    @property
    def raw_bytes(self) -> int:
        """What those take, unless they are compressed."""
        return self._pool.peak * self._raw_part_bytes

    def grow(self, slot_count: int) -> None:
        self._own_rows = grown(self._own_rows, slot_count * self._parts)

    def put(self, slots: Array, chunk: Chunk, base: Placed, sent: Sparse) -> Sparse:
        """Stores a chunk's values, given the slots of its real steps and what `pair_in` gave.

        Returns the steps that needed a value of their own, with those values. They are the real
        steps whose value differs from the following step's, or that none follows.
        """
        steps, place_in_sent, unsent = _needing_own(frozen(sent.steps), chunk.real, chunk.ended)
        values = picked(sent.values, place_in_sent)
        if len(unsent):
            # The next row has these. But that row is skipped, or starts another episode.
            time, lane = np.divmod(steps[unsent], chunk.lanes)
            assign(values, unsent, picked(base, time + 1, lane))
        self.put_own(slots[chunk.places(steps)], values)
        return Sparse(steps, values)

    def put_own(self, slots: Array, values: Column) -> None:
        """Gives steps that have no value of their own one each."""
        rows = self._pool.take(len(slots) * self._parts)
        self._pool.rows.put(rows, {self.path: values})
        self._own_rows[self._parts_of(slots)] = rows

    def has_own(self, slots: Array) -> Array:
        return np.asarray(self._own_rows[slots * self._parts] != PADDING)

    def free(self, slots: Array) -> None:
        """Forgets the values that these steps have of their own."""
        if len(rows := _release_rows(self._own_rows, self._parts_of(slots))):
            self._pool.give_back(rows)

    def _parts_of(self, slots: Array) -> Array:
        """Returns the places in `_own_rows` of all the parts of these slots."""
        slots = slots.astype(np.int64, copy=False)
        if self._parts == 1:
            return slots
        return np.ravel(slots[:, None] * self._parts + np.arange(self._parts))


class NextField(Overlap):
    """A field next_X, whose value is the whole of the following step's X, or `base`."""

    def __init__(
        self, path: KeyPath, spec: Spec, backing: Backing, capacity: int, slot_count: int
    ) -> None:
        self.base = spec.pairs[path]
        self.field = spec.fields[path]
        super().__init__(path, self.field, 1, backing, capacity, slot_count)

    def pair_in(self, chunk: Chunk) -> tuple[Placed, Sparse]:
        return chunk.columns[self.base], chunk.sparse[self.path]

    def get(self, slots: Array, following: Column) -> Column:
        """Returns next_X as [*slots.shape, ...], by overwriting the X of the following steps."""
        places, rows = _find_rows(self._own_rows, slots.ravel().astype(np.int64, copy=False))
        if len(places):
            self._pool.rows.patch(following, places, rows, self.path)
        return following


def compile_now() -> None:
    """Compiles the loops, so that the first chunk does not wait for that."""
    slots = np.zeros(0, np.int64)
    _find_rows(np.zeros(1, np.int32), slots)
    _release_rows(np.zeros(1, np.int32), slots)
    never = constant((1, 1), False, "bool")
    _needing_own(frozen(slots), never, never)


@kernel
def _find_rows(own_rows: Array, slots: Array) -> tuple[Array, Array]:
    """Returns the places of the slots that have a row of their own, and those rows."""
    places = np.empty(len(slots), np.int64)
    rows = np.empty(len(slots), np.int64)
    count = 0
    for place in range(len(slots)):
        places[count] = place
        rows[count] = own_rows[slots[place]]
        count += rows[count] != PADDING
    return places[:count], rows[:count]


@kernel
def _release_rows(own_rows: Array, slots: Array) -> Array:
    """Takes their own rows away from these slots, and returns those rows."""
    rows = np.empty(len(slots), np.int64)
    count = 0
    for slot in slots:  # A slot may come twice.
        rows[count] = own_rows[slot]
        count += rows[count] != PADDING
        own_rows[slot] = PADDING
    return rows[:count]


@kernel
def _needing_own(sent: Array, real: Array, ended: Array) -> tuple[Array, Array, Array]:
    """Finds the steps, as t * B + b, that need a value of their own.

    Returns those steps, the place of each among the steps that were `sent`, and which of them were
    not sent. The place of those is 0.
    """
    length, lanes = real.shape
    steps = np.empty(real.size, np.int64)
    places = np.zeros(real.size, np.int64)
    unsent = np.empty(real.size, np.int64)
    count = 0
    unsent_count = 0
    next_sent = 0
    for t in range(length):
        for b in range(lanes):
            was_sent = next_sent < len(sent) and sent[next_sent] == t * lanes + b
            goes_on = t + 1 < length and real[t + 1, b] and not ended[t, b]
            if real[t, b] and (was_sent or not goes_on):
                steps[count] = t * lanes + b
                if was_sent:
                    places[count] = next_sent
                else:
                    unsent[unsent_count] = count
                    unsent_count += 1
                count += 1
            next_sent += was_sent
    return steps[:count], places[:count], unsent[:unsent_count]
