"""Encodes a padded set of bodies as features that depend on neither order nor padding."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from millpond_core.data.tree import KeyPath
from millpond_core.policies.networks.heads import FORBIDDEN
from millpond_core.policies.networks.mlp import initialized
from millpond_core.policies.networks.normalize import RunningMoments
from millpond_core.policies.settings import NetworkSettings

_PICKED_BODIES = 4


class SetEncoder(nn.Module):
    """Applies one network to each body, and pools the outputs (Zaheer et al. 2017).

    The features are the maxima of the outputs, a few bodies that the network picks by softmax, and
    the fraction of rows that are real. The picked bodies are passed on as they came in, because a
    position that is to be aimed at does not survive pooling well.

    Args:
        leaves: The space of each entry of the observation.
        mask: The entry that says which rows are real bodies.
        members: The entries that have a row for each body.
        settings: The policy's settings.
    """

    static = True

    def __init__(
        self,
        leaves: Mapping[KeyPath, spaces.Space[Any]],
        mask: KeyPath,
        members: Sequence[KeyPath],
        settings: NetworkSettings,
    ) -> None:
        super().__init__()
        self._mask = mask
        self._members = members
        inputs = sum(math.prod((leaves[path].shape or ())[1:]) for path in members)
        self._pooled = settings.set_features
        self.moments = RunningMoments((inputs,)) if settings.normalize_obs else None
        self.layers = nn.Sequential(
            initialized(nn.Linear(inputs, self._pooled)),
            nn.ReLU(),
            initialized(nn.Linear(self._pooled, self._pooled + _PICKED_BODIES), gain=1.0),
        )
        self.width = self._pooled + _PICKED_BODIES * inputs + 1

    def forward(self, leaves: Mapping[KeyPath, Tensor]) -> Tensor:
        real = (leaves[self._mask] != 0)[..., None]
        bodies = self._bodies(leaves)
        if self.moments is not None:
            bodies = self.moments.standardize(bodies)
        bodies = bodies.where(real, 0)  # Multiplying by the mask would let NaN through.
        output = self.layers(bodies).masked_fill(~real, FORBIDDEN)
        maxima = output[..., : self._pooled].max(1).values.relu()
        picked = output[..., self._pooled :].mT.softmax(2) @ bodies
        return torch.cat([maxima, picked.flatten(1), real.float().mean(1)], dim=1)

    def observe(self, leaves: Mapping[KeyPath, Tensor], real: Tensor | None) -> None:
        """Updates the moments with the bodies that are there, on the steps that are `real`."""
        if self.moments is not None:
            present = leaves[self._mask] != 0
            counted = present if real is None else present & real[:, None]
            self.moments.update(self._bodies(leaves).flatten(0, 1), counted.flatten())

    def _bodies(self, leaves: Mapping[KeyPath, Tensor]) -> Tensor:
        """Joins the members of the set into one [N, bodies, inputs] tensor."""
        rows = leaves[self._mask].shape
        return torch.cat([leaves[path].reshape(*rows, -1).float() for path in self._members], 2)
