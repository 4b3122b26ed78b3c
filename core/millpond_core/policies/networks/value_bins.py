"""Values as categorical distributions, which are trained by cross-entropy.

The target is a narrow normal distribution around the usual one, which Farebrother et al. (2024)
call HL-Gauss. The last axis of `logits` is the bins, whose centres lie evenly from -REACH to REACH.
"""

import math

import torch
from torch import Tensor

REACH = 5.0
_DEVIATION = 0.75  # It is in widths of a bin.


def expected_value(logits: Tensor) -> Tensor:
    """Returns the mean of each distribution."""
    centres = torch.linspace(-REACH, REACH, logits.shape[-1], device=logits.device)
    return (logits.softmax(-1) * centres).sum(-1)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Returns each distribution's loss. A target beyond the bins counts as in the outermost."""
    bins = logits.shape[-1]
    position = ((target + REACH) * (bins - 1) / (2 * REACH)).clamp(0, bins - 1)
    edges = torch.arange(bins + 1, device=logits.device) - 0.5
    below = ((edges - position[..., None]) / (_DEVIATION * math.sqrt(2))).erf()
    mass = below[..., 1:] - below[..., :-1]
    return -(mass * logits.log_softmax(-1)).sum(-1) / mass.sum(-1)
