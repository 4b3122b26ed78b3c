"""One writer's lanes: which step follows which, where windows start, and which are ready.

Steps are known by their numbers, which count all that a table has stored.
"""

from typing import NamedTuple

import numpy as np

from millpond_core.data.arrays import Array, constant
from millpond_core.data.chunk import Chunk
from millpond_core.tensors.kernel import kernel
from millpond_replay.tables.windows.links import FIRST, STARTS_A_WINDOW, Links
from millpond_replay.tables.windows.settings import WindowSettings

_ONLY_THE_FIRST_STEP = 2**62  # No episode is long enough for a second window at this stride.


class Added(NamedTuple):
    """What became of a chunk.

    Attributes:
        slots: The slots of its real steps.
        ready: The slots where windows start that are now ready.
        longest_episode: The most steps that any of its episodes has had.
    """

    slots: Array
    ready: Array
    longest_episode: int


class Lanes:
    """Remembers enough of each lane to link its next step, and to see a window fill.

    Attributes:
        episode: [lanes], how many steps each lane's episode has had.
        linked: [lanes], how many steps lead up to each lane's next one. They are those of its
            episode, or all of the lane's if windows cross the ends of episodes.
        recent: [lanes, window], the numbers of the last of those. Step i is in column i % window.
    """

    def __init__(self, lanes: int, settings: WindowSettings) -> None:
        self.count = lanes
        self.episode = np.zeros(lanes, np.int64)
        self.linked = np.zeros(lanes, np.int64)
        self.recent = np.zeros((lanes, settings.window), np.int64)
        self._settings = settings

    def add(self, chunk: Chunk, head: int, oldest: int, links: Links) -> Added:
        """Notes a chunk's steps in `links`.

        They are numbered from `head`, and leave the step of number `oldest` as the ring's oldest.
        """
        stride, episode_ends = self._settings.stride, self._settings.episode_ends
        added = _add(
            *(self.recent, self.episode, self.linked),
            *(links.following, links.preceding, links.flags),
            *(chunk.real, chunk.ended, chunk.steps),
            head,
            oldest,
            stride if isinstance(stride, int) else _ONLY_THE_FIRST_STEP,
            stride == "chunk",
            episode_ends == "cross",
            episode_ends == "pad",
        )
        return Added(*added)

    def waiting(self) -> Array:
        """Returns the numbers of the steps that have less than a window from them on, so far."""
        window = self.recent.shape[1]
        age = (self.linked[:, None] - 1 - np.arange(window)) % window
        return np.asarray(self.recent[age < np.minimum(self.linked, window - 1)[:, None]])


def compile_now() -> None:
    """Compiles the loop, so that the first chunk does not wait for that."""
    never = constant((1, 1), False, "bool")
    chunk = Chunk({("terminated",): never, ("truncated",): never}, {}, {}, None)
    Lanes(1, WindowSettings()).add(chunk, 0, 0, Links(1, keeps_preceding=False))


@kernel
def _add(
    recent: Array,
    episode: Array,
    linked: Array,
    following: Array,
    preceding: Array,
    flags: Array,
    real: Array,
    ended: Array,
    steps: int,
    head: int,
    oldest: int,
    stride: int,
    starts_with_chunks: bool,
    crosses: bool,
    pads: bool,
) -> tuple[Array, Array, int]:
    window = recent.shape[1]
    capacity = len(following) - 1
    lap = oldest - oldest % capacity  # This is the number of a step in the first slot.

    def slot_of(number: int) -> int:
        """Is `number % capacity + 1` without the division, which is slow."""
        return number - lap + 1 - (capacity if number - lap >= capacity else 0)

    def starts_a_window(number: int) -> bool:
        return number >= oldest and (flags[slot_of(number)] & STARTS_A_WINDOW) != 0

    places = linked % window  # Each lane's next step goes in this column of `recent`.
    slots = np.empty(steps, np.int64)
    ready = np.empty(real.size + recent.size, np.int64)
    number = head
    found = 0
    longest_episode = 0
    for t in range(real.shape[0]):
        for b in range(real.shape[1]):
            if not real[t, b]:
                continue
            slot = slot_of(number)
            slots[number - head] = slot
            # The lane's numbers are read once, since numba must assume that any store changes them.
            place = places[b]
            in_episode = episode[b]
            length = linked[b] + 1
            previous = recent[b, place - 1]
            previous_slot = slot_of(previous) if length > 1 and previous >= oldest else 0
            following[slot] = 0
            if previous_slot:
                following[previous_slot] = slot
            if len(preceding):
                preceding[slot] = previous_slot if in_episode else 0
            is_on_a_stride = stride == 1 or in_episode % stride == 0
            is_first_in_chunk = previous < head
            starts = is_on_a_stride or (starts_with_chunks and is_first_in_chunk)
            flags[slot] = STARTS_A_WINDOW * starts + FIRST * (in_episode == 0)

            recent[b, place] = number
            place = place + 1 if place + 1 < window else 0
            number += 1
            longest_episode = max(longest_episode, in_episode + 1)
            start = recent[b, place]  # This is the oldest of the lane's last `window` steps.
            if length >= window and starts_a_window(start):  # Its window has just filled.
                ready[found] = slot_of(start)
                found += 1
            ends = ended[t, b]
            if ends and pads:  # The shorter windows will get no more steps, so they are ready too.
                for filled in range(min(length, window - 1), 0, -1):
                    if starts_a_window(recent[b, place - filled]):
                        ready[found] = slot_of(recent[b, place - filled])
                        found += 1
            is_cut = ends and not crosses
            episode[b] = 0 if ends else in_episode + 1
            linked[b] = 0 if is_cut else length
            places[b] = 0 if is_cut else place
    return slots, ready[:found], longest_episode
