"""Layers as the built-in policies initialise them, and towers, which are their MLPs."""

import itertools
import math

from torch import Tensor, nn

from millpond_core.policies.settings import NetworkSettings
from millpond_core.tensors.activations import tanh_by_sigmoid


class Tanh(nn.Module):
    """Computes tanh in the way that is quicker on the input's device."""

    static = True

    def forward(self, values: Tensor) -> Tensor:
        return tanh_by_sigmoid(values) if values.is_cpu else values.tanh()


def initialized(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    """Gives a layer orthogonal weights and a bias of zero, and returns it."""
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def tower(inputs: int, outputs: int, settings: NetworkSettings, gain: float) -> nn.Sequential:
    """Returns an MLP from [N, inputs] to [N, outputs]. `gain` scales its last layer's weights."""
    activation = {"tanh": Tanh, "relu": nn.ReLU, "elu": nn.ELU}[settings.activation]
    widths = (inputs, *settings.hidden)
    layers: list[nn.Module] = []
    for width_in, width_out in itertools.pairwise(widths):
        layers += [initialized(nn.Linear(width_in, width_out)), activation()]
    return nn.Sequential(*layers, initialized(nn.Linear(widths[-1], outputs), gain))
