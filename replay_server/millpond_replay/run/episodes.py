"""The returns and the lengths of the episodes that pass through the server."""

import math
from collections import deque

import numpy as np

from millpond_core.data.arrays import Array, constant, frozen
from millpond_core.data.chunk import GAME_CONTINUES, Chunk
from millpond_core.system.run_info import RECENT_EPISODES
from millpond_core.tensors.kernel import kernel


class Episodes:
    """Counts the episodes that end, and keeps the mean return and length of the last 100."""

    def __init__(self) -> None:
        self.count = 0
        self.mean_return: float | None = None
        self.recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self.mean_length: float | None = None
        self.recent_lengths: deque[float] = deque(maxlen=RECENT_EPISODES)
        # The loop is compiled now, so that the first chunk does not wait for that.
        never = constant((1, 1), False, "bool")
        for dtype in ("float32", "float64"):
            _add_rewards(np.zeros(1), constant((1, 1), 0, dtype), never, never)

    def add(self, chunk: Chunk, running: Array, running_lengths: Array) -> None:
        """Adds a chunk to each of its lanes' return so far, `running`, and to its length so far."""
        rewards = _reported_rewards(chunk)
        ended = _games_over(chunk)
        ones = constant(ended.shape, 1, "float32")
        if len(lengths := _add_rewards(running_lengths, ones, chunk.real, ended)):
            self.mean_length = _mean_with(self.recent_lengths, lengths)
        if rewards is None:
            self.count += int(ended.sum())
            return
        rewards = frozen(rewards if rewards.dtype == np.float32 else rewards.astype(np.float64))
        returns = _add_rewards(running, rewards, chunk.real, ended)
        if len(returns):
            self.extend(len(returns), returns)

    def extend(self, count: int, returns: Array) -> None:
        """Counts episodes. A return is NaN, and is left out, if its episode's start is missing."""
        self.mean_return = _mean_with(self.recent_returns, returns)
        self.count += count


def _mean_with(recent: deque[float], numbers: Array) -> float | None:
    """Adds the numbers that are finite to the recent ones, and returns their mean."""
    recent.extend(filter(math.isfinite, numbers.tolist()))
    return sum(recent) / len(recent) if recent else None


def _games_over(chunk: Chunk) -> Array:
    """Returns the steps that end an episode, except for those that only lose a life."""
    continues = chunk.columns.get((GAME_CONTINUES,))
    if continues is None or continues.ndim != 2 or continues.dtype.kind not in "biuf":
        return chunk.ended
    return frozen(chunk.ended & (continues == 0))


def _reported_rewards(chunk: Chunk) -> Array | None:
    """Returns `raw_reward` if that is a finite number a step, else `reward`, else None."""
    raw = chunk.columns.get(("raw_reward",))
    reward = chunk.columns.get(("reward",))
    if "reward" in chunk.spec and chunk.spec.fields["reward",].shape:
        reward = None  # A vector of rewards has no one return.
    if raw is None or raw.ndim != 2 or raw.dtype.kind not in "iuf":
        return reward
    return raw if np.isfinite(raw[chunk.real]).all() else reward


@kernel
def _add_rewards(running: Array, reward: Array, real: Array, ended: Array) -> Array:
    """Returns the returns of the episodes that end in these [T, B] steps."""
    returns = np.empty(reward.size)
    count = 0
    for t in range(reward.shape[0]):
        for b in range(reward.shape[1]):
            if real[t, b]:
                running[b] += reward[t, b]
            if ended[t, b]:
                returns[count] = running[b]
                running[b] = 0.0
                count += 1
    return returns[:count]
