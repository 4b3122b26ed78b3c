"""The arrays through which a vector and its lanes pass actions and what those led to."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from millpond_core.spaces import Spaces
from millpond_core.tree import Path, flatten

OUTCOME = np.dtype(  # as millpond_outcome in millpond.h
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
_ALIGNMENT = 64


class Board:
    """Each array has a row for each lane. All lie in one buffer, which processes can share."""

    def __init__(self, spaces: Spaces, lanes: int, allocate: Callable[[int], Any]) -> None:
        groups = flatten(spaces.observation), flatten(spaces.action)
        rows = [(OUTCOME, ())] + [(s.dtype, s.shape) for group in groups for s in group.values()]
        sizes = [lanes * math.prod(shape) * dtype.itemsize for dtype, shape in rows]
        starts = np.cumsum([0] + [size + -size % _ALIGNMENT for size in sizes]).tolist()
        buffer = allocate(starts[-1])
        arrays = (
            np.ndarray((lanes, *shape), dtype, buffer, start)
            for (dtype, shape), start in zip(rows, starts, strict=False)
        )
        self.outcomes = next(arrays)
        self.obs: dict[Path, npt.NDArray[Any]] = {path: next(arrays) for path in groups[0]}
        self.actions: dict[Path, npt.NDArray[Any]] = {path: next(arrays) for path in groups[1]}
