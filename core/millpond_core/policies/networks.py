"""Layers as the built-in policies initialise them, and towers, which are their MLPs."""

import itertools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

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


def tower(inputs: int, outputs: int, settings: NetworkSettings, gain: float) -> nn.Sequential:
    """Returns an MLP from [N, inputs] to [N, outputs]. `gain` scales its last layer's weights."""
    widths = (inputs, *settings.hidden)
    hidden = (_blocks if settings.blocks else _plain_layers)(widths, settings)
    return nn.Sequential(*hidden, initialized(nn.Linear(widths[-1], outputs), gain))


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
