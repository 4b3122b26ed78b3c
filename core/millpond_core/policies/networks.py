"""What the built-in policies are made of: an encoder, and towers of linear layers."""

import itertools
from typing import Any

import gymnasium
from torch import nn

from millpond_core.batch import Batch
from millpond_core.policies.base import Policy
from millpond_core.policies.encoders import Encoder, initialized
from millpond_core.policies.settings import NetworkSettings


class EncodedPolicy(Policy):
    settings: NetworkSettings

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: NetworkSettings,
    ) -> None:
        super().__init__(observation_space, action_space, settings)
        self.encoder = Encoder(observation_space, settings)

    def observe(self, batch: Batch) -> None:
        self.encoder.observe(batch["obs"])


def tower(inputs: int, outputs: int, settings: NetworkSettings, gain: float) -> nn.Sequential:
    activation = nn.Tanh if settings.activation == "tanh" else nn.ReLU
    widths = (inputs, *settings.hidden)
    layers: list[nn.Module] = []
    for narrow, wide in itertools.pairwise(widths):
        layers += [initialized(nn.Linear(narrow, wide)), activation()]
    return nn.Sequential(*layers, initialized(nn.Linear(widths[-1], outputs), gain))
