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
        self.recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self.recent_lengths: deque[float] = deque(maxlen=RECENT_EPISODES)
        # The loop is compiled now, so that the first chunk does not wait for that.
        never = constant((1, 1), False, "bool")
        for dtype in ("float32", "float64"):
            _add_steps(np.zeros(1), np.zeros(1), constant((1, 1), 0, dtype), never, never)

    @property
    def mean_return(self) -> float | None:
        """Any thread may read this, and `mean_length`."""
        return _mean(self.recent_returns.copy())

    @property
    def mean_length(self) -> float | None:
        return _mean(self.recent_lengths.copy())

    def add(self, totals: Array) -> None:
        """Counts the episodes that `ended_episodes` has returned."""
        if len(totals):
            self.recent_lengths.extend(_known(totals[:, 1]))
            self.extend(len(totals), totals[:, 0])

    def extend(self, count: int, returns: Array) -> None:
        """Counts episodes. A return is NaN, and is left out, if its episode's start is missing."""
        self.recent_returns.extend(_known(returns))
        self.count += count


def ended_episodes(chunk: Chunk, running: Array, running_lengths: Array) -> Array:
    """Adds a chunk to each of its lanes' return so far, `running`, and to its length so far.

    Returns [episodes, 2]: the return and the length of each episode that ends in it.
    """
    rewards = _reported_rewards(chunk)
    ended = _games_over(chunk)
    if rewards is None:  # No return is known, so none is kept.
        rewards = constant(ended.shape, np.nan, "float32")
    rewards = frozen(rewards if rewards.dtype == np.float32 else rewards.astype(np.float64))
    return _add_steps(running, running_lengths, rewards, chunk.real, ended)


def _known(numbers: Array) -> list[float]:
    return [*filter(math.isfinite, numbers.tolist())]


def _mean(numbers: deque[float]) -> float | None:
    return sum(numbers) / len(numbers) if numbers else None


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
def _add_steps(returns: Array, lengths: Array, reward: Array, real: Array, ended: Array) -> Array:
    """Returns [episodes, 2]: the return and the length of each that ends in these [T, B] steps."""
    totals = np.empty((ended.sum(), 2))
    count = 0
    for t in range(reward.shape[0]):
        for b in range(reward.shape[1]):
            if real[t, b]:
                returns[b] += reward[t, b]
                lengths[b] += 1
            if ended[t, b]:
                totals[count, 0] = returns[b]
                totals[count, 1] = lengths[b]
                returns[b] = 0.0
                lengths[b] = 0.0
                count += 1
    return totals
