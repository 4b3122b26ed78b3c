"""One writer's lanes: which step follows which, and which windows are ready.

Steps are known by their numbers, which count all that a table has stored. This runs on the host,
where chunks arrive.
"""

import numpy as np

from millpond_core.arrays import Array
from millpond_core.chunk import Chunk
from millpond_replay.kernel import kernel

NONE = -1


class Lanes:
    def __init__(self, lanes: int, window: int) -> None:
        self.count = lanes
        self.recent = np.zeros((lanes, window), np.int64)  # a ring of each lane's last steps
        self.episode = np.zeros(lanes, np.int64)  # steps so far in each lane's episode

    def add(self, chunk: Chunk, first: int) -> tuple[Array, Array]:
        """The step before each real one, or NONE; and the starts of windows that are now ready."""
        real, ended = np.ascontiguousarray(chunk.real), np.ascontiguousarray(chunk.ended)
        return _add(self.recent, self.episode, real, ended, first)

    def unfinished(self) -> Array:
        """The starts of the windows that still wait for steps."""
        window = self.recent.shape[1]
        age = (self.episode[:, None] - 1 - np.arange(window)) % window
        return np.asarray(self.recent[age < np.minimum(self.episode, window - 1)[:, None]])


def compile_now() -> None:
    flags = np.zeros((1, 1), bool)
    _add(np.zeros((1, 1), np.int64), np.zeros(1, np.int64), flags, flags, 0)


@kernel
def _add(
    recent: Array, episode: Array, real: Array, ended: Array, first: int
) -> tuple[Array, Array]:
    window = recent.shape[1]
    previous = np.empty(real.size, np.int64)
    ready = np.empty(real.size + recent.size, np.int64)
    steps = found = 0
    for t in range(real.shape[0]):
        for b in range(real.shape[1]):
            if not real[t, b]:
                continue
            previous[steps] = recent[b, (episode[b] - 1) % window] if episode[b] else NONE
            recent[b, episode[b] % window] = first + steps
            steps += 1
            episode[b] += 1
            full = episode[b] - window  # the place in the episode of the window that just filled
            for place in range(max(full, 0), episode[b] if ended[t, b] else full + 1):
                ready[found] = recent[b, place % window]
                found += 1
            if ended[t, b]:
                episode[b] = 0
    return previous[:steps], ready[:found]
