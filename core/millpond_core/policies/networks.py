"""What the built-in policies are made of: an encoder, and towers of linear layers."""

import itertools
from collections.abc import Collection
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from millpond_core.batch import Batch
from millpond_core.policies.base import Policy
from millpond_core.policies.encoders import Encoder
from millpond_core.policies.inputs import masked_choices
from millpond_core.policies.layers import initialized
from millpond_core.policies.settings import NetworkSettings
from millpond_core.spaces import Spaces
from millpond_core.tree import Path, Tree, at, nest

_FEW = 1 << 14  # numbers


class EncodedPolicy(Policy):
    settings: NetworkSettings

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: NetworkSettings,
        unseen: Collection[Path] = (),
    ) -> None:
        super().__init__(observation_space, action_space, settings)
        self.encoder = Encoder(observation_space, settings, unseen)
        self._masked = masked_choices(Spaces(observation_space, action_space), settings.action_mask)

    def allowed(self, obs: Tree) -> Tree | None:
        """The action masks in `obs`, nested as actions are."""
        masks = {choice.action: at(obs, choice.mask) != 0 for choice in self._masked}
        return nest(masks) if masks else None

    def observe(self, batch: Batch) -> None:
        self.encoder.observe(batch["obs"])


class _Tower(nn.Sequential):
    def forward(self, input: Tensor) -> Any:
        """An actor's few rows go through NumPy, whose calls cost a third of torch's."""
        acting = torch.is_inference_mode_enabled() and input.is_cpu and input.dtype == torch.float32
        if not acting or input.numel() > _FEW:
            return super().forward(input)  # type: ignore[no-untyped-call]
        rows = input.numpy()
        for layer in self:
            if isinstance(layer, nn.Linear):
                rows = rows @ layer.weight.numpy(force=True).T
                rows += layer.bias.numpy(force=True)
            elif isinstance(layer, nn.Tanh):
                np.tanh(rows, out=rows)
            else:
                np.maximum(rows, 0, out=rows)
        return torch.from_numpy(rows)


def tower(inputs: int, outputs: int, settings: NetworkSettings, gain: float) -> nn.Sequential:
    activation = nn.Tanh if settings.activation == "tanh" else nn.ReLU
    widths = (inputs, *settings.hidden)
    layers: list[nn.Module] = []
    for narrow, wide in itertools.pairwise(widths):
        layers += [initialized(nn.Linear(narrow, wide)), activation()]
    return _Tower(*layers, initialized(nn.Linear(widths[-1], outputs), gain))
