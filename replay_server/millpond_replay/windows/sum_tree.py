"""Draws in proportion to mass, in O(log size), on any device."""

import itertools

import numpy as np
import torch
from torch import Tensor

from millpond_core.arrays import Array

FAN = 32
"""Children of a node. A wide tree is shallow, and each level costs a few torch calls."""


class SumTree:
    """A sum is always made afresh from its children, in float64, so errors never add up."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.total = 0.0
        self._levels: list[Tensor] = []
        while size > 1 or not self._levels:
            size = -(-size // FAN)
            self._levels.append(torch.zeros((size, FAN), dtype=dtype, device=device))
            dtype = torch.float64
        self.leaves = self._levels[0].view(-1)

    def refresh(self, changed: Array) -> None:
        """To be called after writing to `leaves`, with the places written."""
        for lower, upper in itertools.pairwise(self._levels):
            changed = changed // FAN
            changed = np.unique(changed[np.diff(changed, prepend=-1) != 0])  # most come in runs
            index = torch.from_numpy(changed).to(lower.device)
            sums = lower.index_select(0, index).sum(1, dtype=torch.float64)
            upper.view(-1).index_copy_(0, index, sums)
        self.total = float(self._levels[-1].sum(dtype=torch.float64))

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """With replacement. Each level has a random number of its own, so none runs out of bits."""
        device, shape = self.leaves.device, (len(self._levels), count, 1)
        chances = torch.rand(shape, generator=generator, dtype=torch.float64, device=device)
        nodes = torch.zeros(count, dtype=torch.int64, device=device)
        for level, chance in zip(reversed(self._levels), chances, strict=True):
            running = level.index_select(0, nodes).cumsum(1, dtype=torch.float64)
            child = torch.searchsorted(running, chance * running[:, -1:], right=True)
            nodes = nodes * FAN + child.squeeze(1)
        return nodes
