"""Steps in order of arrival, each linked to the next step of its lane.

A step's number counts all the steps that the table stored before it.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.batch import Column
from millpond_core.data.chunk import Chunk
from millpond_core.data.placed import Placed
from millpond_core.data.spec import Field, Spec
from millpond_core.data.tree import KeyPath
from millpond_core.tensors.kernel import kernel
from millpond_replay.tables.frames import Frame, grouped, require
from millpond_replay.tables.rows.base import PADDING, Backing
from millpond_replay.tables.rows.next_field import NextField, Overlap, dense_fields
from millpond_replay.tables.rows.stack import Stack
from millpond_replay.tables.rows.stacking import Stacking
from millpond_replay.tables.windows.lanes import Added, Lanes
from millpond_replay.tables.windows.links import FIRST, STARTS_A_WINDOW, Links
from millpond_replay.tables.windows.settings import WindowSettings
from millpond_replay.tables.windows.states import States
from millpond_replay.tables.windows.tails import Tails

_INTEGER = Field("int64")
_NO_VERSIONS = np.zeros(0, np.uint64)


class Ring:
    """Step number n is in slot n % capacity + 1.

    A window's first step is its oldest, so a window is whole for as long as that step is here.
    For the same reason a step is read from later steps of its lane, and never from earlier ones.

    Attributes:
        head: The number of the next step to come.
        oldest: The number of the oldest step that is still here.
        writers: The lanes of each writer that has not been ended.
        states: The recurrent state, if the table keeps any.
        before_editing: Is told the slots and the fields that are about to be overwritten.
    """

    def __init__(
        self,
        spec: Spec,
        settings: WindowSettings,
        backing: Backing,
        stacks: Mapping[KeyPath, Stacking],
    ) -> None:
        capacity = settings.capacity
        self.head = 0
        self.oldest = 0
        self.writers: dict[Hashable, Lanes] = {}
        self.links = Links(capacity, keeps_preceding=settings.history > 0)
        keeps_state = settings.stride == "chunk" and spec.state
        self.states = States(spec.state, backing, capacity + 1) if keeps_state else None
        self.before_editing: Callable[[Array, Iterable[KeyPath]], None] | None = None
        self._settings = settings
        self._capacity = capacity
        self._dense = dense_fields(spec)
        self._stacks = {
            path: Stack(path, spec.fields[path], stacking, backing, capacity)
            for path, stacking in stacks.items()
        }
        first_frames = {path: stack.frame for path, stack in self._stacks.items()}
        self._rows = backing.rows(self._dense | first_frames, capacity + 1)
        self._raw_step_bytes = backing.raw_bytes(self._rows.fields)
        self._next_fields = {
            path: NextField(path, spec, backing, capacity, capacity + 1) for path in spec.pairs
        }
        self._overlaps: list[Overlap] = [*self._next_fields.values(), *self._stacks.values()]
        self._awaiting_next = np.zeros(0, np.int64)  # Loaded slots whose next step is yet to come.
        self._tails: dict[Hashable, dict[KeyPath, Tails]] = {}
        self._censored = np.zeros(capacity + 1 if "censored" in spec else 0, bool)
        # Each is a version plus one, so that none is zero, and unwritten zeros take no memory.
        self._versions = np.zeros(capacity + 1, np.uint64)
        self._has_versions = False

    @staticmethod
    def index_bytes(
        spec: Spec, settings: WindowSettings, stacks: Mapping[KeyPath, Stacking]
    ) -> int:
        """Returns what a step takes besides its row."""
        always = 4 + 1 + 8  # These are its link, its flags and its version.
        with_4_bytes = len(spec.pairs) + (settings.history > 0) + (settings.stride == "chunk")
        with_4_bytes += sum(stacking.frames - 1 for stacking in stacks.values())
        return always + 4 * with_4_bytes + ("censored" in spec)

    @property
    def peak_next_rows(self) -> int:
        """The most values that any next_X has had to store at once."""
        return max((field.peak_rows for field in self._next_fields.values()), default=0)

    def raw_bytes(self, held: int) -> int:
        """Returns about what the fields that are not compressed take, with this many steps."""
        return held * self._raw_step_bytes + sum(each.raw_bytes for each in self._overlaps)

    def slots(self, numbers: Array) -> Array:
        return np.asarray(numbers % self._capacity + 1)

    def numbers(self, slots: Array) -> Array:
        return _numbers(slots, self.oldest, self._capacity)

    def held_slots(self) -> Array:
        """Returns the slot of every step, oldest first."""
        return self.slots(np.arange(self.oldest, self.head))

    # Writing

    def append(self, writer: Hashable, chunk: Chunk) -> Added:
        if writer not in self.writers:
            self.writers[writer] = Lanes(chunk.lanes, self._settings)
        oldest_after = max(self.oldest, self.head + chunk.steps - self._capacity)
        added = self.writers[writer].add(chunk, self.head, oldest_after, self.links)
        slots = added.slots
        self._put(slots, {path: chunk.rows(path) for path in self._dense})
        self._has_versions |= chunk.version is not None
        if self._has_versions:
            self._versions[slots] = 0 if chunk.version is None else chunk.version + 1
        if chunk.first_versions is not None:
            versions = chunk.first_versions[chunk.real[0]]
            self._versions[slots[: len(versions)]] = versions + 1
        if self._overlaps:
            self._put_overlaps(writer, chunk, slots)
        if self.states:
            self.states.put_chunk(slots, chunk, self.links.has(FIRST, slots))
        self.head += chunk.steps
        self.oldest = oldest_after
        return added

    def end_writer(self, writer: Hashable) -> Array:
        """Returns the slots where windows start that are now ready, though they are short."""
        self._tails.pop(writer, None)
        numbers = self.writers.pop(writer).waiting()
        slots = self.slots(numbers[numbers >= self.oldest])
        is_padded = self._settings.episode_ends == "pad"
        return np.asarray(slots[self.links.has(STARTS_A_WINDOW, slots) & is_padded])

    def overwrite(self, starts: Array, columns: Mapping[KeyPath, Array]) -> None:
        """Gives new [N, window, ...] values to the windows at these slots. The last one counts."""
        slots = self.links.forwards(starts, self._settings.window).ravel()
        slots, from_the_end = np.unique(slots[::-1], return_index=True)
        places = (len(starts) * self._settings.window - 1 - from_the_end)[slots != PADDING]
        slots = slots[slots != PADDING]
        if self.before_editing:
            self.before_editing(slots, columns)
        steps = {path: each[divmod(places, each.shape[1])] for path, each in columns.items()}
        for path, field in self._next_fields.items():
            if path in steps:
                self._replace_own(field, slots, steps.pop(path))
            if field.base in steps:
                earlier = self._referring_to(slots, field)
                field.put_own(earlier, self._next_values(path, earlier))
        for path in self._stacks.keys() & steps:
            self._overwrite_stack(self._stacks[path], slots, steps.pop(path))
        self._rows.put(slots, steps)

    def clear(self) -> None:
        """Forgets every step. The lanes stay open, and their episodes go on."""
        slots = self.held_slots()
        for overlap in self._overlaps:
            overlap.free(slots)
        if self.states:
            self.states.free(slots)
        self.oldest = self.head

    # Reading

    def window_slots(self, starts: Array, history: int) -> Array:
        """Returns the slots of the windows that start at these, as [N, history + window]."""
        slots = self.links.forwards(starts, self._settings.window)
        return np.hstack([self._before(starts, history), slots]) if history else slots

    def fields(self, slots: Array, paths: Sequence[KeyPath]) -> dict[KeyPath, Column]:
        """Returns fields as [*slots.shape, ...]."""
        columns = self._dense_values(slots, [path for path in paths if path in self._dense])
        for path in self._next_fields.keys() & paths:
            columns[path] = self._next_values(path, slots)
        return {path: columns[path] for path in paths}

    def step_info(self, slots: Array) -> dict[str, Array]:
        """Returns the entries of `part.STEP_INFO`, each in the shape of `slots`."""
        versions = self._versions if self._has_versions else _NO_VERSIONS
        mask, version, first = _step_info(slots.ravel(), self._censored, versions, self.links.flags)
        return {
            "mask": mask.reshape(slots.shape),
            "version": version.reshape(slots.shape),
            "first": first.reshape(slots.shape),
        }

    # Snapshots

    def export(self, numbers: Array, head: int) -> dict[KeyPath, Column]:
        """Returns steps as they were when the ring had this `head`, for `load`.

        The column "next" is how many steps later each one's lane goes on, or 0 if it does not.
        """
        slots = self.slots(numbers)
        following = self.links.following[slots].astype(np.int64)
        following_numbers = self.numbers(following)
        linked = (following != PADDING) & (following_numbers < head)
        columns = grouped("fields", self._dense_values(slots, [*self._dense]))
        columns["next",] = np.where(linked, following_numbers - numbers, 0)
        columns["flags",] = self.links.flags[slots]
        columns["version",] = self.step_info(slots)["version"]
        for path, field in self._next_fields.items():
            own = np.flatnonzero(field.has_own(slots) | ~linked)
            columns["own", *path] = own
            columns["values", *path] = self._next_values(path, slots[own])
        if self.states:
            columns["has_state",] = places = np.flatnonzero(self.states.has(slots))
            columns |= grouped("state", self.states.get(slots[places]))
        return columns

    def load(self, numbers: Array, frame: Frame) -> None:
        """Puts back steps that `export` gave, except for those before `oldest`."""
        count = len(numbers)
        kept = numbers >= self.oldest
        all_slots = self.slots(numbers)
        slots = all_slots[kept]
        fields = frame.columns("fields", self._dense, count)
        fields = {path: each[count - len(slots) :] for path, each in fields.items()}
        self._put(slots, fields)
        ahead = frame.column(("next",), _INTEGER, count)
        require(((ahead >= 0) & (ahead < self.head - numbers)).all(), "a step leads nowhere")
        following = np.where(ahead > 0, self.slots(numbers + ahead), PADDING)
        self.links.following[slots] = following[kept]
        self.links.flags[slots] = frame.column(("flags",), Field("uint8"), count)[kept]
        self._put_versions(slots, frame.column(("version",), _INTEGER, count)[kept])
        for path, field in self._next_fields.items():
            own = frame.column(("own", *path), _INTEGER)
            values = frame.column(("values", *path), field.field, len(own))
            field.put_own(all_slots[own[kept[own]]], values[kept[own]])
        if self._stacks and len(slots):
            self._load_stacks(slots, fields, newest=numbers[-1])
        if self.states:
            places = frame.column(("has_state",), _INTEGER)
            state = frame.columns("state", self.states.fields, len(places))
            state = {path: each[kept[places]] for path, each in state.items()}
            self.states.put(all_slots[places[kept[places]]], state)

    def finish_loading(self) -> None:
        """Works out the links backwards, which the frames do not have."""
        if self._settings.history:
            self.links.link_backwards(self.held_slots())

    # Helpers

    def _put(self, slots: Array, columns: dict[KeyPath, Placed]) -> None:
        for path, stack in self._stacks.items():
            columns = columns | {path: stack.first_frames(columns[path])}
        self._rows.put(slots, columns)
        if len(self._censored):
            self._censored[slots] = columns["censored",]

    def _put_versions(self, slots: Array, versions: Array) -> None:
        self._has_versions |= bool(np.any(versions >= 0))
        if self._has_versions:
            self._versions[slots] = versions + 1

    def _put_overlaps(self, writer: Hashable, chunk: Chunk, slots: Array) -> None:
        all_tails = self._tails.setdefault(writer, {})
        for overlap in self._overlaps:
            base, sent = overlap.pair_in(chunk)
            if overlap.path not in all_tails:
                all_tails[overlap.path] = Tails(base)
            tails = all_tails[overlap.path]
            copies = tails.continued_by(chunk, base)
            # The chunk's own slots held the steps that it overwrites.
            overlap.free(_held_slots(copies, self.oldest, self._capacity, slots))
            tails.note(chunk, overlap.put(slots, chunk, base, sent), self.head)

    def _dense_values(self, slots: Array, paths: list[KeyPath]) -> dict[KeyPath, Column]:
        if not self._stacks:
            return self._rows.get(slots, paths)
        columns = self._rows.get(slots, [path for path in paths if path not in self._stacks])
        for path in self._stacks.keys() & paths:
            columns[path] = self._stacks[path].get(slots, self.links.following, self._rows)
        return {path: columns[path] for path in paths}

    def _next_values(self, path: KeyPath, slots: Array) -> Column:
        field = self._next_fields[path]
        following = self._dense_values(self.links.following[slots], [field.base])
        return field.get(slots, following[field.base])

    def _before(self, slots: Array, count: int) -> Array:
        if not len(self.links.preceding):
            self.links.link_backwards(self.held_slots())
        return self.links.backwards(slots, count, oldest_slot=self.oldest % self._capacity + 1)

    def _referring_to(self, slots: Array, overlap: Overlap) -> Array:
        """Returns the steps just before these that have no value of their own."""
        earlier = self._before(slots, 1)[:, 0]
        return np.asarray(earlier[(earlier != PADDING) & ~overlap.has_own(earlier)])

    def _replace_own(self, overlap: Overlap, slots: Array, values: Array) -> None:
        for all_tails in self._tails.values():
            all_tails[overlap.path].forget(self.numbers(slots))
        overlap.free(slots)
        overlap.put_own(slots, values)

    def _overwrite_stack(self, stack: Stack, slots: Array, values: Array) -> None:
        # Steps further back read through those just before, so only those need to be detached.
        earlier = self._referring_to(slots, stack)
        unchanged = stack.get(earlier, self.links.following, self._rows)
        stack.put_own(earlier, stack.later_frames(unchanged))
        self._replace_own(stack, slots, stack.later_frames(values))
        self._rows.put(slots, {stack.path: stack.first_frames(values)})
        self._free_copies(stack, np.union1d(slots, self._before(slots, 1)))

    def _load_stacks(self, slots: Array, fields: Mapping[KeyPath, Array], newest: int) -> None:
        """Stores stacks whole, and then frees the copies, up to the step of number `newest`."""
        waiting = np.concatenate([self._awaiting_next, slots])
        following = self.links.following[waiting].astype(np.int64)
        is_early = (following != PADDING) & (self.numbers(following) > newest)
        self._awaiting_next = waiting[is_early]
        for path, stack in self._stacks.items():
            stack.put_own(slots, stack.later_frames(fields[path]))
            self._free_copies(stack, waiting[~is_early])

    def _free_copies(self, stack: Stack, slots: Array) -> None:
        following = self.links.following[slots]
        in_one_episode = (following != PADDING) & ~self.links.has(FIRST, following)
        stack.free_copies(slots[in_one_episode], self.links.following, self._rows)


def compile_now() -> None:
    """Compiles the loops, so that the first draw does not wait for that."""
    slots = np.zeros(0, np.int64)
    _numbers(slots, 0, 1)
    _held_slots(slots, 0, 1, slots)
    _step_info(slots, np.zeros(0, bool), _NO_VERSIONS, np.zeros(0, np.uint8))


@kernel
def _numbers(slots: Array, oldest: int, capacity: int) -> Array:
    numbers = np.empty(len(slots), np.int64)
    for each in range(len(slots)):
        numbers[each] = oldest + (slots[each] - 1 - oldest) % capacity
    return numbers


@kernel
def _held_slots(numbers: Array, oldest: int, capacity: int, others: Array) -> Array:
    """Returns the slots of those of the steps that have not been overwritten, and `others`."""
    slots = np.empty(len(numbers), np.int64)
    count = 0
    for number in numbers:
        slots[count] = number % capacity + 1
        count += number >= oldest
    return np.concatenate((slots[:count], others))


@kernel
def _step_info(
    slots: Array, censored: Array, versions: Array, flags: Array
) -> tuple[Array, Array, Array]:
    """`censored` and `versions` are empty if the ring has none."""
    mask = np.empty(len(slots), np.bool_)
    version = np.empty(len(slots), np.int64)
    first = np.empty(len(slots), np.bool_)
    for each in range(len(slots)):
        slot = slots[each]
        mask[each] = slot != PADDING and not (len(censored) and censored[slot])
        version[each] = np.int64(versions[slot]) - 1 if len(versions) else -1
        first[each] = flags[slot] & FIRST
    return mask, version, first
