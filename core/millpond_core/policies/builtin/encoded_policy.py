"""The base of the built-in policies that act."""

import copy
from typing import Any

import gymnasium
import torch
from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree, at, nest
from millpond_core.errors import ConfigError
from millpond_core.policies.base import PaddingAwarePolicy
from millpond_core.policies.networks.encoders import Encoder
from millpond_core.policies.networks.own_encoder import OwnEncoder
from millpond_core.policies.settings import NetworkSettings
from millpond_core.policies.spaces.entries import entries
from millpond_core.policies.spaces.images import with_images_resolved
from millpond_core.policies.spaces.inputs import (
    condition_entries,
    critic_only_entries,
    critic_only_names,
    masked_choices,
)
from millpond_core.policies.spaces.supported import Spaces


class EncodedPolicy(PaddingAwarePolicy):
    """A policy that turns observations into features, and finds the action masks in them.

    Attributes:
        encoder: Reads every entry of the observation, except those that only a critic sees.
    """

    settings: NetworkSettings

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: NetworkSettings,
    ) -> None:
        settings = with_images_resolved(observation_space, settings)
        names = critic_only_names(observation_space, settings)
        settings = settings.model_copy(update={"critic_only": names})
        super().__init__(observation_space, action_space, settings)
        self._critic_only = frozenset(
            critic_only_entries(observation_space, settings)
            + condition_entries(observation_space, settings)
        )
        if self._critic_only >= entries(observation_space).keys():
            raise ConfigError("policy.critic_only and conditions leave nothing to act on")
        kind = OwnEncoder if settings.has_own_encoder else Encoder
        self.encoder: Encoder | OwnEncoder = kind(observation_space, settings, self._critic_only)
        self._masked = masked_choices(Spaces(observation_space, action_space), settings.action_mask)

    def allowed(self, obs: Tree) -> Tree | None:
        """Returns the action masks in `obs`, nested as actions are, or None if it has none."""
        masks = {choice.action: at(obs, choice.mask) != 0 for choice in self._masked}
        return nest(masks) if masks else None

    def observe(self, batch: Batch, real: Tensor | None = None) -> None:
        self.encoder.observe(batch["obs"], real)

    def make_critic_only_encoder(self) -> Encoder | None:
        """Returns a new encoder of the entries that `encoder` leaves out, if there are any."""
        if not self._critic_only:
            return None
        seen_by_both = entries(self.observation_space).keys() - self._critic_only
        return Encoder(self.observation_space, self.settings, left_out=seen_by_both)

    def make_full_encoder(self) -> "Encoder | OwnEncoder | JoinedEncoders":
        """Returns an encoder of every entry, for a separate critic. It starts as `encoder` is."""
        shared, rest = copy.deepcopy(self.encoder), self.make_critic_only_encoder()
        return JoinedEncoders(shared, rest) if rest else shared


class JoinedEncoders(nn.Module):
    """Puts the features of two encoders end to end."""

    static = True

    def __init__(self, first: Encoder | OwnEncoder, second: Encoder) -> None:
        super().__init__()
        self.first = first
        self.second = second
        self.width = first.width + second.width

    def forward(self, obs: Tree) -> Tensor:
        return torch.cat([self.first(obs), self.second(obs)], dim=1)

    def observe(self, obs: Tree, real: Tensor | None = None) -> None:
        self.first.observe(obs, real)
        self.second.observe(obs, real)
