"""The forward and backward passes of a stack of linear layers on a CPU, without autograd."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from torch import Tensor, nn

from millpond_core.data.arrays import Array
from millpond_core.policies.fast_layers import ELU, LINEAR, RELU, TANH, Layers, product
from millpond_core.tensors.kernel import float_kernel


class DirectTower:
    """Linear layers with tanh, ReLU or ELU between them.

    Args:
        layers: The weights.
        gradients: The array that `backward` overwrites for each of `layers.parameters`.
    """

    def __init__(self, layers: Layers, gradients: Sequence[Array] = ()) -> None:
        self.layers = layers
        self._gradients = gradients
        self._inputs: list[Array] = []

    @classmethod
    def of(cls, tower: nn.Sequential, gradients: Mapping[Tensor, Tensor]) -> Self:
        """Shares a tower's weights, and the tensors that their gradients go into."""
        return cls(Layers.of(tower), [gradients[each].numpy() for each in tower.parameters()])

    def forward(self, features: Array) -> Array:
        """Maps [N, inputs] to [N, outputs], and keeps each layer's input for a backward pass."""
        self._inputs = []
        return self.layers.forward(features, self._inputs)

    def backward(self, output_grad: Array) -> None:
        """Works out the parameters' gradients from that of the last `forward`'s result."""
        self._backward(output_grad, self._gradients)

    def new_gradients(self, output_grad: Array, of_input: bool) -> list[Array | None]:
        """Returns the gradient in the input, or None, and then those of each weight and bias."""
        gradients = [np.empty(each.shape, np.float32) for each in self.layers.parameters]
        first_grad = self._backward(output_grad, gradients)
        return [product(first_grad, self.layers.weights[0]) if of_input else None, *gradients]

    def input_gradient(self, output_grad: Array) -> Array:
        """Returns the gradient in the last `forward`'s input, and leaves the parameters' alone."""
        gradient = np.ascontiguousarray(output_grad, np.float32)
        for layer in reversed(range(len(self._inputs))):
            gradient = product(gradient, self.layers.weights[layer])
            if layer:
                unused = np.empty(gradient.shape[1], np.float32)
                _through_activation(gradient, self._inputs[layer], self.layers.activation, unused)
        return gradient

    def _backward(self, output_grad: Array, gradients: Sequence[Array]) -> Array:
        """Overwrites `gradients`. Returns the gradient in the first linear layer's output."""
        weight_grads, bias_grads = gradients[::2], gradients[1::2]
        gradient = np.ascontiguousarray(output_grad, np.float32)
        _through_activation(gradient, gradient, LINEAR, bias_grads[-1])
        for layer in reversed(range(len(self._inputs))):
            rows = self._inputs[layer]
            product(gradient.T, rows, out=weight_grads[layer])
            if layer:
                gradient = product(gradient, self.layers.weights[layer])
                _through_activation(gradient, rows, self.layers.activation, bias_grads[layer - 1])
        return gradient


@float_kernel
def _through_activation(gradient: Array, output: Array, activation: int, bias_grad: Array) -> None:
    """Multiplies `gradient` in place by the slope of the activation that gave `output`.

    It overwrites `bias_grad` with the sum of the rows that result.
    """
    zero, one = np.float32(0), np.float32(1)
    slopes = gradient.reshape(-1)
    values = output.reshape(-1)
    if activation == TANH:
        for each in range(len(slopes)):
            slopes[each] *= one - values[each] * values[each]
    elif activation == RELU:
        for each in range(len(slopes)):
            slopes[each] = slopes[each] if values[each] > zero else zero
    elif activation == ELU:
        for each in range(len(slopes)):
            slopes[each] *= one if values[each] > zero else values[each] + one
    for column in range(len(bias_grad)):
        bias_grad[column] = zero
    for row in range(len(gradient)):
        for column in range(len(bias_grad)):
            bias_grad[column] += gradient[row, column]
