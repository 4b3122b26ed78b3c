"""The encoder, which turns an observation, nested or not, into one vector of features."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from millpond_core.data.tree import KeyPath, Tree, flatten
from millpond_core.errors import ConfigError
from millpond_core.policies.networks.image_encoder import ImageEncoder
from millpond_core.policies.networks.normalize import RunningMoments
from millpond_core.policies.networks.set_encoder import SetEncoder
from millpond_core.policies.settings import NetworkSettings
from millpond_core.policies.spaces.entries import entries
from millpond_core.policies.spaces.images import Image, find_images, is_standardized
from millpond_core.policies.spaces.inputs import body_sets


class Encoder(nn.Module):
    """Maps [N, ...] observations to [N, width] features, from all entries but those `left_out`.

    Attributes:
        parts: A module for each entry that is not in a set of bodies, in the order of their names.
        sets: A module for each set of bodies.
    """

    static = True

    def __init__(
        self,
        space: spaces.Space[Any],
        settings: NetworkSettings,
        left_out: Collection[KeyPath] = (),
    ) -> None:
        super().__init__()
        leaves = entries(space)
        images = find_images(space, settings)
        sets = body_sets(space, settings.sets)
        in_sets = set(sets).union(*sets.values())  # These are the masks and their members.
        self._paths = sorted(leaves.keys() - in_sets - set(left_out))
        parts = [_part(leaves[path], images.get(path), settings) for path in self._paths]
        set_encoders = []
        for mask, members in sets.items():
            if seen := [path for path in members if path not in left_out]:
                set_encoders.append(SetEncoder(leaves, mask, seen, settings))
        self.parts = nn.ModuleList(parts)
        self.sets = nn.ModuleList(set_encoders)
        self.width = sum(part.width for part in parts) + sum(each.width for each in set_encoders)
        has_image = any(isinstance(part, ImageEncoder) for part in parts)
        if settings.encoder == "cnn" and not (has_image or left_out):
            raise ConfigError(f'policy.encoder = "cnn" needs a Box of 2 axes or more, not {space}')

    def forward(self, obs: Tree) -> Tensor:
        leaves = flatten(obs)
        features = [part(leaves[path]) for path, part in zip(self._paths, self.parts, strict=True)]
        features += [set_encoder(leaves) for set_encoder in self.sets]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)

    def observe(self, obs: Tree, real: Tensor | None = None) -> None:
        """Updates the moments that normalise observations, from the rows that are `real`."""
        leaves = flatten(obs)
        for path, part in zip(self._paths, self.parts, strict=True):
            if isinstance(part, Numbers) and part.moments is not None:
                part.moments.update(leaves[path].reshape(len(leaves[path]), part.width), real)
            elif isinstance(part, ImageEncoder):
                part.observe(leaves[path], real)
        for set_encoder in self.sets:
            assert isinstance(set_encoder, SetEncoder)
            set_encoder.observe(leaves, real)


def _part(
    space: spaces.Space[Any], image: Image | None, settings: NetworkSettings
) -> "Numbers | _OneHot | ImageEncoder":
    """Returns the module that encodes one entry. `image` is None unless that is one."""
    if isinstance(space, spaces.Discrete):
        return _OneHot(np.array([space.n], np.int64), np.array([space.start], np.int64))
    if isinstance(space, spaces.MultiDiscrete):
        return _OneHot(space.nvec.ravel().astype(np.int64), space.start.ravel().astype(np.int64))
    if image:
        assert isinstance(space, spaces.Box)
        return ImageEncoder(space, image, settings)
    return Numbers(math.prod(space.shape or ()), is_standardized(space, image, settings))


class Numbers(nn.Module):
    """Flattens an entry, and standardises it if `normalize` is set."""

    static = True

    def __init__(self, width: int, normalize: bool) -> None:
        super().__init__()
        self.width = width
        self.moments = RunningMoments((width,)) if normalize else None

    def forward(self, leaf: Tensor) -> Tensor:
        flat = leaf.reshape(-1 if self.width else leaf.shape[0], self.width).float()
        return flat if self.moments is None else self.moments.standardize(flat)


class _OneHot(nn.Module):
    """Encodes discrete values as one-hot vectors, end to end.

    A value outside its space sets no feature. EnvPool's step counts end one past their space.
    """

    static = True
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
        given = leaf.reshape(leaf.shape[0], -1).long()
        inside = given.clamp(*self.bounds)
        zeros = torch.zeros(leaf.shape[0], self.width, device=leaf.device)
        return zeros.scatter_(1, inside + self.offsets, (inside == given).float())
