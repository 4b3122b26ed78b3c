"""A padded set of bodies as features that depend on neither their order nor the padding."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from millpond_core.policies.heads import FORBIDDEN
from millpond_core.policies.layers import initialized
from millpond_core.policies.normalize import RunningMoments
from millpond_core.policies.settings import NetworkSettings
from millpond_core.tree import Path

_POINTERS = 4


class SetEncoder(nn.Module):
    """One network sees each body (Zaheer et al. 2017). The features are its outputs' maxima, the
    share of rows that are in use, and a few bodies that it picks out by softmax, as they came in,
    since a position that is to be aimed at does not survive pooling well.
    """

    def __init__(
        self,
        leaves: Mapping[Path, spaces.Space[Any]],
        mask: Path,
        members: Sequence[Path],
        settings: NetworkSettings,
    ) -> None:
        super().__init__()
        self._mask, self._members = mask, members
        inputs = sum(math.prod((leaves[path].shape or ())[1:]) for path in members)
        self._pooled = settings.set_features
        self.moments = RunningMoments((inputs,)) if settings.normalize_obs else None
        self.layers = nn.Sequential(
            initialized(nn.Linear(inputs, self._pooled)),
            nn.ReLU(),
            initialized(nn.Linear(self._pooled, self._pooled + _POINTERS), gain=1.0),
        )
        self.width = self._pooled + _POINTERS * inputs + 1

    def forward(self, leaves: Mapping[Path, Tensor]) -> Tensor:
        live, bodies = (leaves[self._mask] != 0)[..., None], self._bodies(leaves)
        if self.moments is not None:
            bodies = self.moments.standardize(bodies)
        bodies = bodies.where(live, 0)  # a product would let NaN through
        output = self.layers(bodies).masked_fill(~live, FORBIDDEN)
        maxima = output[..., : self._pooled].max(1).values.relu()
        picked = output[..., self._pooled :].mT.softmax(2) @ bodies
        return torch.cat([maxima, picked.flatten(1), live.float().mean(1)], dim=1)

    def observe(self, leaves: Mapping[Path, Tensor]) -> None:
        if self.moments is not None and len(live := self._bodies(leaves)[leaves[self._mask] != 0]):
            self.moments.update(live)

    def _bodies(self, leaves: Mapping[Path, Tensor]) -> Tensor:
        rows = leaves[self._mask].shape
        return torch.cat([leaves[path].reshape(*rows, -1).float() for path in self._members], 2)
