"""A tower that acts through `fast_layers`, which exists only for speed."""

from typing import Any

import torch
from torch import Tensor, nn

_MOST_INPUT_NUMBERS = 1 << 14  # A larger input goes through torch.


class FastTower(nn.Sequential):
    """A sequence that starts with a `Linear` layer, and holds only those and activations."""

    def forward(self, input: Tensor) -> Any:
        acting = (
            not torch.compiler.is_compiling()
            and torch.is_inference_mode_enabled()
            and input.is_cpu
            and input.dtype == torch.float32
        )
        if not acting or input.ndim != 2 or input.numel() > _MOST_INPUT_NUMBERS:
            return super().forward(input)  # type: ignore[no-untyped-call]
        # It is imported here, since numba is slow to import and most users of a policy never act.
        from millpond_core.policies.fast_layers import Layers

        return torch.from_numpy(Layers.of(self).forward(input.numpy()))
