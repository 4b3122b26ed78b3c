"""Activation functions that torch computes slowly on a CPU."""

import torch
from torch import Tensor


def tanh_by_sigmoid(values: Tensor) -> Tensor:
    """Returns tanh to within 2e-7. On a CPU, torch's own takes several times as long."""
    if values.element_size() < 4:  # With few digits, the difference would lose most of them.
        return tanh_by_sigmoid(values.float()).to(values.dtype)
    return torch.rsub((values + values).sigmoid(), -1, alpha=-2)  # This is 2 * sigmoid - 1.
