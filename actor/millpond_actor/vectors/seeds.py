"""Gives each episode a number, and derives its seed from that."""

import logging
import secrets
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TypeAlias, TypeGuard

import numpy as np
import numpy.typing as npt

from millpond_core.data.seeding import mixed_seed
from millpond_core.errors import EnvError

log = logging.getLogger("millpond")
Seeds: TypeAlias = npt.NDArray[np.uint32]
Ids: TypeAlias = npt.NDArray[np.int64]
_SEED_COUNT = 2**32
_FIRST_BLOCK_SIZE = 1 << 10
_LARGEST_BLOCK_SIZE = 1 << 16


class Numbering:
    """Hands out episode numbers. Episode n has the seed `base + n`, modulo 2**32.

    A shallow copy goes on as the original would.

    Args:
        base: The seed of episode 0. By default it is random.
        reserve: Returns the first of a given count of numbers that nobody else has. Without it,
            the numbers count from 0.
    """

    def __init__(self, base: int | None = None, reserve: Callable[[int], int] | None = None):
        self._base = secrets.randbelow(_SEED_COUNT) if base is None else base
        self._reserve = reserve
        self._block_size = _FIRST_BLOCK_SIZE
        self._next = 0
        self._block_end = 0
        self._given_seeds: Seeds | None = None

    def begin(self, seed: int | Sequence[int] | None, lanes: int) -> tuple[Ids, Seeds]:
        """Returns the numbers and seeds of every lane's first episode, for `Vector.reset`.

        If seeds are given, later ones count on from the highest of them.
        """
        if seed is None:
            return self.take(lanes)
        seeds = _checked(seed, lanes)
        ids = self._next_ids(lanes)
        self._base = int(seeds.max()) - int(ids[-1])
        self._given_seeds = seeds
        return ids, seeds.copy()

    def take(self, count: int) -> tuple[Ids, Seeds]:
        """Returns the numbers and seeds of the next `count` episodes."""
        while True:
            ids = self._next_ids(count)
            seeds = (ids + self._base).astype(np.uint32)
            if self._given_seeds is None or ids[-1] + self._base < _SEED_COUNT:
                return ids, seeds
            # The seeds have wrapped round, so they could meet those that `begin` was given.
            if not np.isin(seeds, self._given_seeds).any():
                return ids, seeds

    def _next_ids(self, count: int) -> Ids:
        if self._reserve and self._next + count > self._block_end:
            size = max(self._block_size, count)
            last_block_end = self._block_end
            self._next = self._reserve(size)
            self._block_end = self._next + size
            self._block_size = min(2 * self._block_size, _LARGEST_BLOCK_SIZE)
            if last_block_end <= _SEED_COUNT < self._block_end:
                log.warning("this run has used all 2**32 seeds, and now uses them again")
        self._next += count
        return np.arange(self._next - count, self._next)


def first_training_seed(run_seed: int) -> int:
    """Returns the seed from which a run's episodes count."""
    return mixed_seed(run_seed) % 2**30


def first_evaluation_seed(seed: int) -> int:
    """Returns the seed from which an evaluation's episodes count, well above those of training."""
    return 2**30 + 2**29 + mixed_seed(seed) % 2**28


def one_seed(seeds: Seeds) -> int:
    """Returns the seed of a vector that has one random generator for all its lanes."""
    are_consecutive = (np.diff(seeds.astype(int)) == 1).all()
    return int(seeds[0]) if are_consecutive else mixed_seed(seeds.tolist())


def _checked(seed: object, lanes: int) -> Seeds:
    """Returns a seed for each lane from what `Vector.reset` was given, or raises `EnvError`."""
    seeds: list[object]
    if _is_whole(seed):
        seeds = [int(seed) + lane for lane in range(lanes)]
    elif isinstance(seed, list | tuple | range) or (isinstance(seed, np.ndarray) and seed.ndim):
        seeds = list(seed)
    else:
        raise EnvError(f"a seed is a whole number, a list of them, or None, not {seed!r}")
    if len(seeds) != lanes:
        raise EnvError(f"there are {len(seeds)} seeds for {lanes} lanes")
    for lane, each in enumerate(seeds):
        if not (_is_whole(each) and 0 <= int(each) < _SEED_COUNT):
            raise EnvError(f"the seed of lane {lane} is {each!r}, which is not a uint32", lane)
    return np.array(seeds, np.uint32)


def _is_whole(value: object) -> TypeGuard[Integral]:
    return isinstance(value, Integral) and not isinstance(value, bool)
