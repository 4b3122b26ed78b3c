"""Observations, nested or not, as one vector of features."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from millpond_core.errors import ConfigError
from millpond_core.policies.inputs import body_sets
from millpond_core.policies.layers import initialized
from millpond_core.policies.normalize import RunningMoments
from millpond_core.policies.set_encoder import SetEncoder
from millpond_core.policies.settings import NetworkSettings
from millpond_core.tree import Path, Tree, flatten


class Encoder(nn.Module):
    """[N, ...] observations to [N, width], from all their entries but those `left_out`."""

    def __init__(
        self, space: spaces.Space[Any], settings: NetworkSettings, left_out: Collection[Path] = ()
    ) -> None:
        super().__init__()
        leaves, sets = dict(sorted(flatten(space).items())), body_sets(space, settings.sets)
        in_sets = {path for mask, members in sets.items() for path in (mask, *members)}
        self._paths = [path for path in leaves if path not in in_sets and path not in left_out]
        parts = [_part(leaves[path], settings) for path in self._paths]
        seen = {mask: [p for p in members if p not in left_out] for mask, members in sets.items()}
        bodies = [SetEncoder(leaves, mask, each, settings) for mask, each in seen.items() if each]
        self.parts, self.sets = nn.ModuleList(parts), nn.ModuleList(bodies)
        self.width = sum(part.width for part in parts) + sum(each.width for each in bodies)
        has_image = any(isinstance(part, _Image) for part in parts)
        if settings.encoder == "cnn" and not (has_image or left_out):
            raise ConfigError(f'policy.encoder = "cnn" needs a Box of 2 or 3 axes, not {space}')

    def forward(self, obs: Tree) -> Tensor:
        leaves = flatten(obs)
        features = [part(leaves[path]) for path, part in zip(self._paths, self.parts, strict=True)]
        features += [bodies(leaves) for bodies in self.sets]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)

    def observe(self, obs: Tree) -> None:
        leaves = flatten(obs)
        for path, part in zip(self._paths, self.parts, strict=True):
            if isinstance(part, _Numbers) and part.moments is not None:
                part.moments.update(leaves[path].reshape(-1, part.width))
        for bodies in self.sets:
            assert isinstance(bodies, SetEncoder)
            bodies.observe(leaves)


def _part(space: spaces.Space[Any], settings: NetworkSettings) -> "_Numbers | _OneHot | _Image":
    if isinstance(space, spaces.Discrete):
        return _OneHot(np.array([space.n]), np.array([space.start]))
    if isinstance(space, spaces.MultiDiscrete):
        return _OneHot(space.nvec.ravel(), space.start.ravel())
    shape = space.shape or ()
    if isinstance(space, spaces.Box):
        looks_like_image = len(shape) == 3 and space.dtype == np.uint8
        asked = settings.encoder == "cnn" and len(shape) in (2, 3)
        if asked or (settings.encoder == "auto" and looks_like_image):
            return _Image(space, settings.cnn_features)
    return _Numbers(math.prod(shape), settings.normalize_obs and isinstance(space, spaces.Box))


class _Numbers(nn.Module):
    def __init__(self, width: int, normalize: bool) -> None:
        super().__init__()
        self.width = width
        self.moments = RunningMoments((width,)) if normalize else None

    def forward(self, leaf: Tensor) -> Tensor:
        flat = leaf.reshape(-1, self.width).float()
        return flat if self.moments is None else self.moments.standardize(flat)


class _OneHot(nn.Module):
    """A value outside its space sets nothing. EnvPool's step counts end one past theirs."""

    offsets: Tensor
    bounds: Tensor

    def __init__(self, sizes: Any, starts: Any) -> None:
        super().__init__()
        self.width = int(sizes.sum())
        offsets = torch.tensor(np.cumsum(sizes) - sizes - starts, dtype=torch.int64)
        self.register_buffer("offsets", offsets, persistent=False)
        bounds = torch.tensor(np.stack([starts, starts + sizes - 1]), dtype=torch.int64)
        self.register_buffer("bounds", bounds, persistent=False)

    def forward(self, leaf: Tensor) -> Tensor:
        given = leaf.reshape(len(leaf), -1).long()
        inside = given.clamp(*self.bounds)
        zeros = torch.zeros(len(leaf), self.width, device=leaf.device)
        return zeros.scatter_(1, inside + self.offsets, (inside == given).float())


class _Image(nn.Module):
    """The network of Mnih et al. (2015), or 3x3 convolutions for an image too small for it."""

    def __init__(self, space: spaces.Box, width: int) -> None:
        super().__init__()
        self.width = width
        self._shape = space.shape if len(space.shape) == 3 else (1, *space.shape)
        self._channels_last = len(space.shape) == 3 and self._shape[2] < self._shape[0]
        self._scale = 1 / 255 if space.dtype == np.uint8 else 1.0
        sides = list(self._shape)
        channels = sides.pop(2 if self._channels_last else 0)
        plan = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]
        if min(sides) < 36:
            plan = [(16, 3, 1, 1), (32, 3, 2, 1)]
        layers: list[nn.Module] = []
        for out, kernel, stride, padding in plan:
            layers += [initialized(nn.Conv2d(channels, out, kernel, stride, padding)), nn.ReLU()]
            channels, sides = out, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        last = initialized(nn.Linear(channels * math.prod(sides), width))
        self.layers = nn.Sequential(*layers, nn.Flatten(), last, nn.ReLU())

    def forward(self, leaf: Tensor) -> Tensor:
        image = leaf.reshape(-1, *self._shape).float() * self._scale
        features: Tensor = self.layers(image.permute(0, 3, 1, 2) if self._channels_last else image)
        return features
