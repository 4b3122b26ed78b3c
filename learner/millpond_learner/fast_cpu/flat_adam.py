"""Adam on a CPU, with all of a network's gradients and moments in flat arrays.

One compiled loop then clips the gradients and works out every weight's change.
tests/learner/test_fused.py holds it to `torch.optim.Adam`.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from millpond_core.data.arrays import Array
from millpond_core.policies.fast_layers import SharedArrays
from millpond_core.tensors.kernel import float_kernel
from millpond_learner.fused import ADAM, Moments


class FlatAdam:
    """Trains parameters that are contiguous float32 on the CPU.

    Attributes:
        gradients: For each parameter, the tensor that its gradient must be in before a `step`.
        moments: Adam's state for each parameter. Like `gradients`, it is made of views.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self._parameters = list(parameters)
        self._weights = SharedArrays()
        self._bounds = np.cumsum([0, *sizes])
        self._gradient = np.zeros(sum(sizes), np.float32)
        self._mean = np.zeros_like(self._gradient)
        self._mean_square = np.zeros_like(self._gradient)
        self._steps = np.zeros(len(sizes), np.float32)

        def views(flat: Array) -> list[Tensor]:
            return list(map(Tensor.view_as, torch.from_numpy(flat).split(sizes), parameters))

        steps = torch.from_numpy(self._steps)
        self.moments = list(map(Moments, views(self._mean), views(self._mean_square), steps))
        self.gradients = views(self._gradient)
        self._changes = [each.numpy() for each in self.gradients]

    @np.errstate(all="ignore")
    def step(self, loss: float, learning_rate: float, max_norm: float | None) -> bool:
        """Clips the gradients to `max_norm`, and takes a step, which uses them up.

        It returns False, and changes nothing, if the loss or a gradient is not finite.
        """
        norm = math.sqrt(self._gradient.dot(self._gradient))
        if not math.isfinite(norm + loss):
            return False
        scale = 1.0 if max_norm is None or norm <= max_norm else max_norm / norm
        arrays = self._gradient, self._mean, self._mean_square, self._steps, self._bounds
        _adam(*arrays, scale, float(learning_rate), ADAM["beta1"], ADAM["beta2"], ADAM["eps"])
        for weight, change in zip(self._weights.of(self._parameters), self._changes, strict=True):
            weight += change
        # Autograd cannot see NumPy's writes, and would go on using a graph of the old weights.
        torch.autograd.graph.increment_version(self._parameters)
        return True


@float_kernel
def _adam(
    gradients: Array,
    means: Array,
    mean_squares: Array,
    steps: Array,
    bounds: Array,
    scale: float,
    learning_rate: float,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    """Moves the moments, and overwrites each gradient with the change that its weight needs."""
    for parameter in range(len(steps)):
        steps[parameter] += 1
        step_size = np.float32(learning_rate / (1 - beta1 ** steps[parameter]))
        correction = np.float32(1 / math.sqrt(1 - beta2 ** steps[parameter]))
        part = slice(bounds[parameter], bounds[parameter + 1])
        gradient, mean, mean_square = gradients[part], means[part], mean_squares[part]
        for each in range(len(gradient)):
            clipped = gradient[each] * np.float32(scale)
            mean[each] += np.float32(1 - beta1) * (clipped - mean[each])
            mean_square[each] += np.float32(1 - beta2) * (clipped * clipped - mean_square[each])
            denominator = np.sqrt(mean_square[each]) * correction + np.float32(eps)
            gradient[each] = -step_size * mean[each] / denominator
