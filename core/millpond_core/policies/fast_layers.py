"""The layers of the built-in policies on NumPy arrays. This module exists only for speed.

With a small network on a CPU, the cost is in the calls rather than in the arithmetic, and a call to
NumPy costs a third of one to torch. tests/core/test_fast_layers.py holds all this to torch.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from millpond_core.data.arrays import Array
from millpond_core.policies.normalize import LIMIT, RunningMoments
from millpond_core.tensors.kernel import float_kernel

LINEAR, TANH, RELU, ELU = range(4)
ACTIVATIONS: dict[type, int] = {nn.Tanh: TANH, nn.ReLU: RELU, nn.ELU: ELU}

_LEAST_THREADED_PRODUCTS = 1 << 20  # Threads do not pay for fewer multiplications than this.


class SharedArrays:
    """Gives arrays that share the memory of some tensors on the CPU.

    It makes them anew only after a tensor has been given other memory, as by `weight.data = ...`.
    """

    def __init__(self) -> None:
        self._places: list[object] = []
        self._arrays: list[Array] = []

    def of(self, tensors: Sequence[Tensor]) -> list[Array]:
        """Returns an array for each tensor."""
        # The arrays keep the old memory alive, so no new tensor can have its address.
        places: list[object] = [(each.data_ptr(), each.shape, each.stride()) for each in tensors]
        if places != self._places:
            self._arrays = [each.detach().numpy() for each in tensors]
            self._places = places
        return self._arrays


class Layers:
    """A tower of linear layers, with one kind of activation between them.

    Args:
        parameters: The weight and then the bias of each layer, as float32.
        activation: One of the constants above.
    """

    def __init__(self, parameters: list[Array], activation: int) -> None:
        self.parameters = parameters
        self.weights = parameters[::2]
        self.biases = parameters[1::2]
        self.activation = activation

    @classmethod
    def of(cls, tower: nn.Sequential) -> Self:
        """Shares a tower's weights, which must then stay where they are: float32 on the CPU."""
        linear = [module for module in tower if isinstance(module, nn.Linear)]
        arrays = [each.detach().numpy() for layer in linear for each in (layer.weight, layer.bias)]
        return cls(arrays, ACTIVATIONS[type(tower[1])] if len(linear) > 1 else LINEAR)

    def move_towards(self, source: Self, fraction: float) -> None:
        """Moves each weight that fraction of the way to the source's, as a target network does."""
        _move_towards(self._flat_parameters, source._flat_parameters, fraction)

    @cached_property
    def _flat_parameters(self) -> tuple[Array, ...]:
        return tuple(each.reshape(-1) for each in self.parameters)

    def forward(self, rows: Array, inputs: list[Array] | None = None) -> Array:
        """Maps [N, inputs] to [N, outputs]. Each layer's input is appended to `inputs`."""
        last = self.weights[-1]
        for weight, bias in zip(self.weights, self.biases, strict=True):
            if inputs is not None:
                inputs.append(rows)
            rows = product(rows, weight.T)
            activation = LINEAR if weight is last else self.activation
            _add_and_activate(rows, bias, activation)
            if activation == ELU:
                _elu_in_place(rows)
        return rows


def product(left: Array, right: Array, out: Array | None = None) -> Array:
    """Multiplies matrices. A large product is left to torch if that has several threads."""
    if torch.get_num_threads() == 1 or left.size * right.shape[1] < _LEAST_THREADED_PRODUCTS:
        result: Array = np.dot(left, right, out)
        return result
    target = None if out is None else torch.from_numpy(out)
    return torch.mm(torch.from_numpy(left), torch.from_numpy(right), out=target).numpy()


def standardizer(moments: RunningMoments) -> Callable[[Array], Array]:
    """Returns what does `moments.standardize` for [N, width] float32, as the moments then are."""
    mean = moments.mean.numpy()
    variance = moments.variance.numpy()

    def standardize(rows: Array) -> Array:
        result = np.empty(rows.shape, np.float32)
        _standardize(rows, mean, variance, result)
        return result

    return standardize


def _elu_in_place(rows: Array) -> None:
    """Applies ELU as max(x, exp(min(x, 0)) - 1), which has no branch for NumPy to be slow on."""
    negative = np.minimum(rows, 0)
    np.exp(negative, out=negative)
    negative -= 1
    np.maximum(rows, negative, out=rows)


def _lambert_fraction(depth: int) -> tuple[tuple[np.float32, ...], ...]:
    """Returns polynomials P and Q, highest power first, with tanh(x) near x P(x^2) / Q(x^2).

    They come from cutting off Lambert's continued fraction x / (1 + x^2 / (3 + x^2 / (5 + ...))).
    """
    above, below = np.poly1d([0.0]), np.poly1d([1.0])
    for odd in range(2 * depth - 1, 1, -2):
        above, below = np.poly1d([1.0, 0.0]) * below, odd * below + above
    return tuple(tuple(np.float32(each.coeffs / below[0])) for each in (below, below + above))  # type: ignore[arg-type]


_P, _Q = _lambert_fraction(depth=14)
_ONE = np.float32(1)
_ZERO = np.float32(0)
_SATURATED = np.float32(9)  # From here on, tanh is 1 in float32.


@float_kernel
def _tanh(x: np.float32) -> np.float32:
    """Is within 1e-6 of tanh, and compiles to vector instructions. NaN stays NaN."""
    x = _SATURATED if x > _SATURATED else x
    x = -_SATURATED if x < -_SATURATED else x
    square = x * x
    above = _ZERO
    for power in range(len(_P)):
        above = above * square + _P[power]
    below = _ZERO
    for power in range(len(_Q)):
        below = below * square + _Q[power]
    y = x * above / below
    y = _ONE if y > _ONE else y
    return -_ONE if y < -_ONE else y


@float_kernel
def _add_and_activate(rows: Array, bias: Array, activation: int) -> None:
    """Adds the bias to each row, and then applies tanh or ReLU."""
    for row in range(len(rows)):
        for column in range(len(bias)):
            rows[row, column] += bias[column]
    numbers = rows.reshape(-1)
    if activation == TANH:
        for each in range(len(numbers)):
            numbers[each] = _tanh(numbers[each])
    elif activation == RELU:
        for each in range(len(numbers)):
            numbers[each] = _ZERO if numbers[each] < _ZERO else numbers[each]


@float_kernel
def _move_towards(ours: tuple[Array, ...], theirs: tuple[Array, ...], fraction: float) -> None:
    for parameter in range(len(ours)):
        numbers, goals = ours[parameter], theirs[parameter]
        for each in range(len(numbers)):
            numbers[each] += fraction * (np.float64(goals[each]) - numbers[each])


@float_kernel
def _standardize(rows: Array, mean: Array, variance: Array, result: Array) -> None:
    for column in range(len(mean)):
        scale = _ONE / np.sqrt(variance[column] + np.float32(1e-8))
        for row in range(len(rows)):
            value = (rows[row, column] - mean[column]) * scale
            result[row, column] = 0.0 if np.isnan(value) else min(max(value, -LIMIT), LIMIT)
