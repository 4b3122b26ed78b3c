"""The forward and backward passes of a stack of linear layers on a CPU, without autograd."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from millpond_core.data.arrays import Array
from millpond_core.policies.fast_tower import elu_in_place
from millpond_learner import fused

_NARROW = 16
"""NumPy is several times as quick as torch at a matrix product with a side shorter than this."""


_TALL = 2048
"""On one thread and this many rows, NumPy's products took 0.6 to 0.9 of torch's time on an EPYC."""


class _Layer(NamedTuple):
    weight: Tensor
    transposed: Tensor
    bias: Tensor
    weight_grad: Tensor
    bias_grad: Tensor


class DirectTower:
    """Linear layers with tanh, ReLU or ELU between them.

    Args:
        tower: The layers, whose weights this object shares.
        gradients: For each parameter, the tensor that `backward` overwrites with its gradient.
    """

    def __init__(self, tower: nn.Sequential, gradients: Mapping[Tensor, Tensor]) -> None:
        self._uses_tanh = any(isinstance(module, nn.Tanh) for module in tower)
        self._uses_elu = any(isinstance(module, nn.ELU) for module in tower)
        self._layers = [
            _Layer(
                weight=module.weight.detach(),
                transposed=module.weight.detach().T,
                bias=module.bias.detach(),
                weight_grad=gradients[module.weight],
                bias_grad=gradients[module.bias],
            )
            for module in tower
            if isinstance(module, nn.Linear)
        ]
        self._inputs: list[Tensor] = []
        self._is_tall = False

    def forward(self, features: Array) -> Array:
        """Maps [N, inputs] to [N, outputs], and keeps each layer's input for `backward`."""
        rows = torch.from_numpy(features)
        self._inputs = []
        self._is_tall = len(rows) >= _TALL and torch.get_num_threads() == 1
        for layer in self._layers:
            is_hidden = bool(self._inputs)
            if is_hidden and self._uses_tanh:
                numbers = rows.numpy()
                np.tanh(numbers, out=numbers)  # On some CPUs torch's is slower than the layers.
            elif is_hidden and self._uses_elu:
                elu_in_place(rows.numpy())
            elif is_hidden:
                rows.relu_()
            self._inputs.append(rows)
            if self._is_tall:
                rows = torch.from_numpy(rows.numpy() @ layer.transposed.numpy()).add_(layer.bias)
            else:
                rows = torch.addmm(layer.bias, rows, layer.transposed)
        return rows.numpy()

    def backward(self, output_grad: Array) -> None:
        """Works out the parameters' gradients from that of the last `forward`'s result."""
        gradient = torch.from_numpy(output_grad)
        for layer in reversed(self._layers):
            rows = self._inputs.pop()
            if self._is_tall or min(layer.weight.shape) < _NARROW:
                np.dot(gradient.numpy().T, rows.numpy(), out=layer.weight_grad.numpy())
            else:
                torch.mm(gradient.t(), rows, out=layer.weight_grad)
            torch.sum(gradient, 0, out=layer.bias_grad)
            if not self._inputs:
                return
            if self._is_tall:
                gradient = torch.from_numpy(np.dot(gradient.numpy(), layer.weight.numpy()))
            else:
                gradient = torch.mm(gradient, layer.weight)
            if self._uses_tanh:
                fused.through_tanh(gradient, rows)
            elif self._uses_elu:
                fused.through_elu(gradient, rows)
            else:
                gradient *= rows.sign()
