"""A tower's forward and backward passes on a CPU, without autograd."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from millpond_core.arrays import Array

_NARROW = 16  # NumPy is several times as quick as torch at a product with a side below this
_tanh_backward = torch.ops.aten.tanh_backward.grad_input


class _Layer(NamedTuple):
    weight: Tensor
    transposed: Tensor
    bias: Tensor
    by_weight: Tensor
    by_bias: Tensor


class DirectTower:
    """Linear layers with one kind of activation between them.

    `backward` overwrites the tensor that `gradients` has for each parameter.
    """

    def __init__(self, tower: nn.Sequential, gradients: Mapping[Tensor, Tensor]) -> None:
        self._tanh = any(isinstance(each, nn.Tanh) for each in tower)
        self._layers: list[_Layer] = []
        for each in tower:
            if isinstance(each, nn.Linear):
                weight, found = each.weight.detach(), (gradients[each.weight], gradients[each.bias])
                self._layers.append(_Layer(weight, weight.T, each.bias.detach(), *found))
        self._inputs: list[Tensor] = []

    def forward(self, features: Array) -> Array:
        rows, self._inputs = torch.from_numpy(features), []
        for layer in self._layers:
            if self._inputs and self._tanh:  # on some CPUs torch's takes longer than the layers do
                np.tanh(numbers := rows.numpy(), out=numbers)
            elif self._inputs:
                rows.relu_()
            self._inputs.append(rows)
            rows = torch.addmm(layer.bias, rows, layer.transposed)
        return rows.numpy()

    def backward(self, by_output: Array) -> None:
        slope = torch.from_numpy(by_output)
        for layer in reversed(self._layers):
            input = self._inputs.pop()
            if min(layer.weight.shape) < _NARROW:
                np.dot(slope.numpy().T, input.numpy(), out=layer.by_weight.numpy())
            else:
                torch.mm(slope.t(), input, out=layer.by_weight)
            torch.sum(slope, 0, out=layer.by_bias)
            if self._inputs:
                slope = torch.mm(slope, layer.weight)
                if self._tanh:
                    _tanh_backward(slope, input, grad_input=slope)
                else:
                    slope *= input.sign()
