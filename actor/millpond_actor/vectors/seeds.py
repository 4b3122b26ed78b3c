"""A number for each episode, and from it a seed."""

import logging
import secrets
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from millpond_core.errors import EnvError

log = logging.getLogger("millpond")
Seeds: TypeAlias = npt.NDArray[np.uint32]
Ids: TypeAlias = npt.NDArray[np.int64]
SEEDS = 2**32
_LEAST_BLOCK, _MOST_BLOCK = 1 << 10, 1 << 16


class Numbering:
    """Episode n has the seed `base + n`, modulo 2**32.

    `reserve(count)` gives the first of `count` numbers that nobody else has; by default they
    count from 0. A shallow copy goes on as the original would.
    """

    def __init__(self, base: int | None = None, reserve: Callable[[int], int] | None = None):
        self._base = secrets.randbelow(SEEDS) if base is None else base
        self._reserve, self._block = reserve, _LEAST_BLOCK
        self._next, self._end = 0, 0 if reserve else 2**63
        self._listed: Seeds | None = None

    def begin(self, seed: int | Sequence[int] | None, lanes: int) -> tuple[Ids, Seeds]:
        """For the first episode of every lane. Later seeds count on from the highest given."""
        if seed is None:
            return self.take(lanes)
        seeds = _checked(seed, lanes)
        ids = self._ids(lanes)
        self._base, self._listed = int(seeds.max()) - int(ids[-1]), seeds
        return ids, seeds.copy()

    def take(self, count: int) -> tuple[Ids, Seeds]:
        while True:
            ids = self._ids(count)
            seeds = (ids + self._base).astype(np.uint32)
            wrapped = self._listed is not None and ids[-1] + self._base >= SEEDS
            if not (wrapped and np.isin(seeds, np.asarray(self._listed)).any()):
                return ids, seeds

    def _ids(self, count: int) -> Ids:
        if self._reserve and self._next + count > self._end:
            size = max(self._block, count)
            before, self._next = self._end, self._reserve(size)
            self._end, self._block = self._next + size, min(2 * self._block, _MOST_BLOCK)
            if before <= SEEDS < self._end:
                log.warning("this run has used all 2**32 seeds, and now uses them again")
        self._next += count
        return np.arange(self._next - count, self._next)


def _checked(seed: object, lanes: int) -> Seeds:
    seeds: list[object]
    if isinstance(seed, Integral) and not isinstance(seed, bool):
        seeds = [int(seed) + lane for lane in range(lanes)]
    elif isinstance(seed, list | tuple | range) or (isinstance(seed, np.ndarray) and seed.ndim):
        seeds = list(seed)
    else:
        raise EnvError(f"a seed is a whole number, a list of them, or None, not {seed!r}")
    if len(seeds) != lanes:
        raise EnvError(f"there are {len(seeds)} seeds for {lanes} lanes")
    for lane, each in enumerate(seeds):
        if isinstance(each, bool) or not (isinstance(each, Integral) and 0 <= int(each) < SEEDS):
            raise EnvError(f"the seed of lane {lane} is {each!r}, which is not a uint32", lane)
    return np.array(seeds, np.uint32)
