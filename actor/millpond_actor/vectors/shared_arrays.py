"""The arrays through which a vector gives its lanes their actions, and gets their results."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from millpond_core.data.arrays import Array, aligned
from millpond_core.data.tree import KeyPath
from millpond_core.policies.spaces.entries import entries
from millpond_core.policies.spaces.supported import Spaces

_Layout: TypeAlias = tuple[tuple[int, ...], np.dtype[Any]]

OUTCOME = np.dtype(
    [
        ("reward", "f8"),
        ("raw_reward", "i8"),
        ("ticks", "i4"),
        ("terminated", "u1"),
        ("truncated", "u1"),
        ("censored", "u1"),
    ],
    align=True,
)
"""The layout of `millpond_outcome` in millpond.h."""

BLANK_OUTCOME = (0, 0, 1, 0, 0, 0)
"""An outcome as a lane gets it: zeros, with `ticks` 1."""


class SharedArrays:
    """Arrays with a row for each lane. All lie in one buffer, which processes can share.

    Args:
        spaces: The spaces of one lane. With `lanes` they fix the layout, in any process.
        lanes: The number of rows.
        allocate: Returns a writable buffer of a given number of bytes.

    Attributes:
        outcomes: [lanes] records of `OUTCOME`.
        obs: A [lanes, ...] array for each entry of the observation.
        actions: A [lanes, ...] array for each part of the action.
    """

    def __init__(self, spaces: Spaces, lanes: int, allocate: Callable[[int], Any]) -> None:
        obs_spaces = entries(spaces.observation)
        action_spaces = entries(spaces.action)
        layouts: list[_Layout] = [((lanes,), OUTCOME)]
        for space in (*obs_spaces.values(), *action_spaces.values()):
            # A narrower dtype could wrap a value from outside the space round into it.
            is_discrete = isinstance(space, Discrete | MultiDiscrete)
            dtype = np.dtype(np.int64) if is_discrete else space.dtype
            layouts.append(((lanes, *space.shape), dtype))
        arrays = iter(_in_one_buffer(layouts, allocate))
        self.outcomes = next(arrays)
        self.obs: dict[KeyPath, Array] = {path: next(arrays) for path in obs_spaces}
        self.actions: dict[KeyPath, Array] = {path: next(arrays) for path in action_spaces}


def _in_one_buffer(layouts: list[_Layout], allocate: Callable[[int], Any]) -> list[Array]:
    """Returns an array for each (shape, dtype), one after another in a new buffer."""
    sizes = [aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in layouts]
    buffer = allocate(sum(sizes))
    arrays: list[Array] = []
    offset = 0
    for (shape, dtype), size in zip(layouts, sizes, strict=True):
        arrays.append(np.ndarray(shape, dtype, buffer, offset))
        offset += size
    return arrays
