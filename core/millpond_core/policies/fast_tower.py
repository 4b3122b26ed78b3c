"""A forward pass through NumPy, which exists only for speed.

An actor sends a few rows at a time through a small network, so the cost is in the calls rather than
in the arithmetic, and a call to NumPy costs a third of one to torch. The plain way is
`nn.Sequential`, and a test holds the two to the same output.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from millpond_core.data.arrays import Array

_MOST_INPUT_NUMBERS = 1 << 14  # A larger input goes through torch.


def elu_in_place(rows: Array) -> None:
    """Applies ELU as max(x, exp(min(x, 0)) - 1), which has no branch for NumPy to be slow on."""
    negative = np.minimum(rows, 0)
    np.exp(negative, out=negative)
    negative -= 1
    np.maximum(rows, negative, out=rows)


class FastTower(nn.Sequential):
    """A sequence that starts with a `Linear` layer, and holds only those and activations."""

    def forward(self, input: Tensor) -> Any:
        acting = torch.is_inference_mode_enabled() and input.is_cpu and input.dtype == torch.float32
        if not acting or input.numel() > _MOST_INPUT_NUMBERS:
            return super().forward(input)  # type: ignore[no-untyped-call]
        rows = input.numpy()
        for layer in self:
            if isinstance(layer, nn.Linear):
                rows = rows @ layer.weight.numpy(force=True).T
                rows += layer.bias.numpy(force=True)
            elif isinstance(layer, nn.Tanh):
                np.tanh(rows, out=rows)
            elif isinstance(layer, nn.ReLU):
                np.maximum(rows, 0, out=rows)
            else:
                elu_in_place(rows)
        return torch.from_numpy(rows)
