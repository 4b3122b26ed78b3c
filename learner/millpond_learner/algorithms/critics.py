"""SAC's two Q-functions."""

from typing import Any

import torch
from torch import Tensor, nn

from millpond_core.data.tree import Tree
from millpond_core.policies.base import Policy
from millpond_core.policies.builtin.encoded_policy import JoinedEncoders
from millpond_core.policies.builtin.squashed_gaussian import SquashedGaussian
from millpond_core.policies.networks.encoders import Encoder
from millpond_core.policies.networks.mlp import mlp
from millpond_core.policies.networks.modes import own_copy
from millpond_core.policies.networks.own_encoder import OwnEncoder
from millpond_core.policies.networks.value_bins import expected_value
from millpond_core.policies.settings import NetworkSettings
from millpond_learner.settings import SACSettings

_FOR_A_USERS_POLICY = NetworkSettings(hidden=(256, 256), activation="relu")


class Critics(nn.Module):
    """Two Q-functions as one batched network, with one encoder of their own.

    For the built-in policy they have its kind of layers, and start with a copy of its encoder.
    """

    static = True

    def __init__(self, policy: Policy, action_size: int, settings: SACSettings) -> None:
        super().__init__()
        self.encoder: Encoder | OwnEncoder | JoinedEncoders
        if isinstance(policy, SquashedGaussian):
            layers = policy.settings
            self.encoder = policy.make_full_encoder()
        else:
            layers = _FOR_A_USERS_POLICY
            self.encoder = Encoder(policy.observation_space, layers)
        if settings.critic_hidden is not None:
            layers = layers.model_copy(update={"hidden": settings.critic_hidden})
        self._has_bins = settings.value_bins is not None
        inputs, outputs = self.encoder.width + action_size, settings.value_bins or 1
        self.tower = mlp(inputs, outputs, layers, gain=0.01 if self._has_bins else 1.0, members=2)

    def forward(self, obs: Tree, action: Tensor) -> Tensor:
        """Returns both values, [2, N], of actions that are scaled to lie between -1 and 1."""
        outputs = self.outputs(obs, action)
        return expected_value(outputs) if self._has_bins else outputs.squeeze(2)

    def outputs(self, obs: Tree, action: Tensor) -> Tensor:
        """Returns the values as [2, N, 1], or with `value_bins` their logits, [2, N, bins]."""
        features = torch.cat([self.encoder(obs), action], 1)
        outputs: Tensor = self.tower(features.expand(2, -1, -1))
        return outputs


class OwnCritics(nn.Module):
    """Two Q-functions from a policy's `make_critic`. It is called as `Critics` is."""

    static = True

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.critics = nn.ModuleList(policy.make_critic() for _ in range(2))

    def forward(self, obs: Tree, action: Tensor) -> Tensor:
        values = (each(own_copy(obs), action) for each in self.critics)
        return torch.stack([value.reshape(len(action)) for value in values])

    def outputs(self, obs: Tree, action: Tensor) -> Tensor:
        return self.forward(obs, action)[..., None]
