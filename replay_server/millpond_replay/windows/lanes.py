"""One writer's lanes: which step follows which, and which windows are ready.

Steps are known by their numbers, which count all that a table has stored.
"""

import numpy as np

from millpond_core.arrays import Array, constant
from millpond_core.chunk import Chunk
from millpond_replay.kernel import kernel


class Lanes:
    def __init__(self, lanes: int, window: int) -> None:
        self.count = lanes
        self.recent = np.zeros((lanes, window), np.int64)  # a ring of each lane's last steps
        self.episode = np.zeros(lanes, np.int64)  # steps so far in each lane's episode

    def add(self, chunk: Chunk, first: int, links: Array) -> tuple[Array, Array]:
        """Links the chunk's real steps, numbered from `first`, by slot. Returns their slots, and
        those where windows start that are now ready.
        """
        return _add(self.recent, self.episode, chunk.real, chunk.ended, first, chunk.steps, links)

    def unfinished(self) -> Array:
        """The starts of the windows that still wait for steps."""
        window = self.recent.shape[1]
        age = (self.episode[:, None] - 1 - np.arange(window)) % window
        return np.asarray(self.recent[age < np.minimum(self.episode, window - 1)[:, None]])


def compile_now() -> None:
    flags, links = constant((1, 1), False, "bool"), np.zeros(2, np.int32)
    _add(np.zeros((1, 1), np.int64), np.zeros(1, np.int64), flags, flags, 0, 0, links)
    follow(links, np.zeros(1, np.int64), 1)


@kernel
def follow(links: Array, starts: Array, window: int) -> Array:
    """The slots of windows, [N, window]. Step by step, so that they wait for memory together."""
    slots = np.empty((len(starts), window), np.int64)
    for each in range(len(starts)):
        slots[each, 0] = starts[each]
    for t in range(1, window):
        for each in range(len(starts)):
            slots[each, t] = links[slots[each, t - 1]]
    return slots


@kernel
def _add(
    recent: Array, episode: Array, real: Array, ended: Array, first: int, steps: int, links: Array
) -> tuple[Array, Array]:
    window, capacity = recent.shape[1], len(links) - 1
    oldest = max(first + steps - capacity, 0)
    lap = oldest - oldest % capacity  # the number of a step in the first slot

    def slot_of(number: int) -> int:
        return number - lap + 1 - (capacity if number - lap >= capacity else 0)

    places = episode % window  # in `recent`, of each lane's next step
    slots, ready = np.empty(steps, np.int64), np.empty(real.size + recent.size, np.int64)
    number, found = first, 0
    for t in range(real.shape[0]):
        for b in range(real.shape[1]):
            if not real[t, b]:
                continue
            slots[number - first] = slot = slot_of(number)
            links[slot] = 0
            previous = recent[b, places[b] - 1]
            if episode[b] and previous >= oldest:
                links[slot_of(previous)] = slot
            recent[b, places[b]] = number
            places[b] = places[b] + 1 if places[b] + 1 < window else 0
            number += 1
            episode[b] += 1
            # The window that has just filled; and at an episode's end, the shorter ones too.
            for age in range(min(episode[b], window), 0 if ended[t, b] else window - 1, -1):
                start = recent[b, places[b] - age]
                if start >= oldest:
                    ready[found] = slot_of(start)
                    found += 1
            if ended[t, b]:
                episode[b] = places[b] = 0
    return slots, ready[:found]
