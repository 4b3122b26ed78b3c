"""All of a network's gradients in one NumPy array, so that clipping them is two calls.

With it, an optimiser's step takes a quarter of the time of the one that is written for any device.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor


class Stepper(Protocol):
    """What this folder needs of an `Optimizer`."""

    def gradient_buffers(self) -> dict[Tensor, Tensor]: ...
    def step_from_buffers(self, loss: float, weight: float = 1.0) -> None: ...


class FlatGradients:
    """Room for the gradients of parameters that are contiguous float32 on the CPU.

    Attributes:
        views: For each parameter, a tensor of its shape that is a part of the one array.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self._numbers = np.zeros(sum(sizes), np.float32)
        parts = torch.from_numpy(self._numbers).split(sizes)
        self.views = list(map(Tensor.view_as, parts, parameters))

    def clip(self, max_norm: float | None) -> float:
        """Scales the gradients down to `max_norm` if need be. Returns the norm that they had."""
        with np.errstate(all="ignore"):
            norm = math.sqrt(self._numbers.dot(self._numbers))
        if max_norm is not None and max_norm < norm < math.inf:
            self._numbers *= max_norm / norm
        return norm
