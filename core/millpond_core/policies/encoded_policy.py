"""The base of the built-in policies that act."""

from collections.abc import Collection
from typing import Any

import gymnasium
from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.data.tree import KeyPath, Tree, at, nest
from millpond_core.policies.base import MaskingPolicy
from millpond_core.policies.encoders import Encoder
from millpond_core.policies.images import with_images_resolved
from millpond_core.policies.inputs import masked_choices
from millpond_core.policies.own_encoder import OwnEncoder
from millpond_core.policies.settings import NetworkSettings
from millpond_core.policies.spaces import Spaces


class EncodedPolicy(MaskingPolicy):
    """A policy that turns observations into features, and finds the action masks in them.

    Attributes:
        encoder: Reads every entry of the observation, except those that are `left_out`.
    """

    settings: NetworkSettings

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: NetworkSettings,
        left_out: Collection[KeyPath] = (),
    ) -> None:
        settings = with_images_resolved(observation_space, settings)
        super().__init__(observation_space, action_space, settings)
        kind = OwnEncoder if settings.has_own_encoder else Encoder
        self.encoder: Encoder | OwnEncoder = kind(observation_space, settings, left_out)
        self._masked = masked_choices(Spaces(observation_space, action_space), settings.action_mask)

    def allowed(self, obs: Tree) -> Tree | None:
        """Returns the action masks in `obs`, nested as actions are, or None if it has none."""
        masks = {choice.action: at(obs, choice.mask) != 0 for choice in self._masked}
        return nest(masks) if masks else None

    def observe(self, batch: Batch, real: Tensor | None = None) -> None:
        self.encoder.observe(batch["obs"], real)
