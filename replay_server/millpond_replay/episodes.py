"""The returns of the episodes that pass through the server."""

from collections import deque

import numpy as np

from millpond_core.arrays import Array, constant, frozen
from millpond_core.chunk import Chunk
from millpond_replay.kernel import kernel

RECENT = 100


class Episodes:
    def __init__(self) -> None:
        self.count = 0
        self.mean_return: float | None = None
        self.recent: deque[float] = deque(maxlen=RECENT)
        no = constant((1, 1), False, "bool")
        for dtype in ("float32", "float64"):  # compiles it
            _finish(np.zeros(1), constant((1, 1), 0, dtype), no, no)

    def add(self, chunk: Chunk, running: Array) -> None:
        """`running` is each lane's return so far. `raw_reward`, if there is one, beats `reward`."""
        raw = chunk.columns.get(("raw_reward",))
        usable = raw is not None and raw.ndim == 2 and raw.dtype.kind in "iuf"
        if raw is None or not (usable and np.isfinite(raw[chunk.real]).all()):
            raw = chunk.columns.get(("reward",))
        if raw is None:  # a window table needs no rewards
            self.count += int(chunk.ended.sum())
            return
        reward = frozen(raw if raw.dtype == np.float32 else raw.astype(np.float64))
        returns = _finish(running, reward, chunk.real, chunk.ended)
        if len(returns):
            self.extend(len(returns), returns)

    def extend(self, count: int, returns: Array) -> None:
        """A return is NaN, and left out of the mean, if the start of its episode went missing."""
        self.recent.extend(returns[np.isfinite(returns)][-RECENT:].tolist())
        self.mean_return = sum(self.recent) / len(self.recent) if self.recent else None
        self.count += count


@kernel
def _finish(running: Array, reward: Array, real: Array, ended: Array) -> Array:
    returns = np.empty(reward.size)
    count = 0
    for t in range(reward.shape[0]):
        for b in range(reward.shape[1]):
            if real[t, b]:
                running[b] += reward[t, b]
            if ended[t, b]:
                returns[count], running[b] = running[b], 0.0
                count += 1
    return returns[:count]
