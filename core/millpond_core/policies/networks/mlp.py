"""Layers as the built-in policies initialise them, and their MLPs."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from millpond_core.policies.settings import NetworkSettings
from millpond_core.tensors.activations import tanh_by_sigmoid


class Tanh(nn.Module):
    """Computes tanh in the way that is quicker on the input's device."""

    static = True

    def forward(self, values: Tensor) -> Tensor:
        return tanh_by_sigmoid(values) if values.is_cpu else values.tanh()


_ACTIVATIONS: dict[str, type[nn.Module]] = {"tanh": Tanh, "relu": nn.ReLU, "elu": nn.ELU}
_BLOCK_EXPANSION = 4  # A residual block's inner layer is this many times as wide as the block.


def initialized(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    """Gives a layer orthogonal weights and a bias of zero, and returns it."""
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Residual(nn.Sequential):
    """Adds its input to what its layers make of it."""

    static = True

    def forward(self, values: Tensor) -> Tensor:
        change: Tensor = super().forward(values)  # type: ignore[no-untyped-call]
        return values + change


class Stacked(nn.Module):
    """The weights and the biases of several layers of one shape, with a first axis for the layers.

    A subclass applies each layer to its own part of a [members, N, inputs] tensor, all at once.
    """

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.stack([each.get_parameter(name).detach() for each in layers]))
            for name in ("weight", "bias")
        )


class StackedLinear(Stacked):
    static = True

    def forward(self, values: Tensor) -> Tensor:
        return values @ self.weight.mT + self.bias[:, None]


class StackedNorm(Stacked):
    static = True

    def forward(self, values: Tensor) -> Tensor:
        return layer_norm(values, values.shape[-1:]) * self.weight[:, None] + self.bias[:, None]


def mlp(
    inputs: int, outputs: int, settings: NetworkSettings, gain: float, members: int | None = None
) -> nn.Sequential:
    """Returns an MLP from [N, inputs] to [N, outputs]. `gain` scales its last layer's weights.

    With `members`, it is that many independent MLPs, from [members, N, inputs].
    """
    if members:
        alone = [mlp(inputs, outputs, settings, gain) for _ in range(members)]
        stacked: nn.Sequential = _stacked(alone)
        return stacked
    widths = (inputs, *settings.hidden)
    hidden = (_blocks if settings.blocks else _plain_layers)(widths, settings)
    return nn.Sequential(*hidden, initialized(nn.Linear(widths[-1], outputs), gain))


def _stacked(modules: Sequence[Any]) -> Any:
    """Returns one module that does the work of these, which have the same layers."""
    first = modules[0]
    if isinstance(first, nn.Sequential):
        return type(first)(*map(_stacked, zip(*modules, strict=True)))
    kind = {nn.Linear: StackedLinear, nn.LayerNorm: StackedNorm}.get(type(first))
    return kind(modules) if kind else first


def _plain_layers(widths: Sequence[int], settings: NetworkSettings) -> Iterator[nn.Module]:
    for width_in, width_out in itertools.pairwise(widths):
        yield initialized(nn.Linear(width_in, width_out))
        yield from _norm(width_out, settings)
        yield _ACTIVATIONS[settings.activation]()


def _blocks(widths: Sequence[int], settings: NetworkSettings) -> Iterator[nn.Module]:
    """Yields a residual block for each hidden width, laid out as in SimBa (Lee et al. 2025)."""
    for number, (width_in, width) in enumerate(itertools.pairwise(widths)):
        if number == 0 or width_in != width:
            yield initialized(nn.Linear(width_in, width), gain=1.0)
        yield Residual(
            *_norm(width, settings),
            initialized(nn.Linear(width, _BLOCK_EXPANSION * width)),
            _ACTIVATIONS[settings.activation](),
            initialized(nn.Linear(_BLOCK_EXPANSION * width, width), gain=1.0),
        )
    if settings.hidden:
        yield from _norm(widths[-1], settings)


def _norm(width: int, settings: NetworkSettings) -> list[nn.Module]:
    return [nn.LayerNorm(width)] if settings.norm else []
