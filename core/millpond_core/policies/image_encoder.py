"""The convolutional network that encodes one image of an observation."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from millpond_core.data.arrays import Array
from millpond_core.policies.entries import real_bounds
from millpond_core.policies.images import is_standardized, sizes
from millpond_core.policies.networks import initialized
from millpond_core.policies.normalize import RunningMoments
from millpond_core.policies.settings import NetworkSettings

# Each convolution is (output channels, kernel size, stride, padding).
_ATARI_CONVOLUTIONS = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
_SMALL_CONVOLUTIONS = ((16, 3, 1, 1), (32, 3, 2, 1))
_HALVING_CONVOLUTION = (64, 3, 2, 1)
_SHORTEST_ATARI_SIDE = 36
_MOST_CELLS = 400  # The last layer has weights for each cell, so a larger grid is halved again.


class ImageEncoder(nn.Module):
    """The network of Mnih et al. (2015), or 3x3 convolutions for an image too small for it.

    Attributes:
        scale: What each channel is multiplied by, [channels, 1, 1].
        moments: Each channel's moments, if they are used instead of `scale`.
    """

    static = True
    scale: Tensor

    def __init__(self, space: spaces.Box, layout: str, settings: NetworkSettings) -> None:
        super().__init__()
        self.width = settings.cnn_features
        self._shape = space.shape
        self._sizes = sizes(space.shape, layout)
        # The axes of a batch of images, in the order channels, height, width, as c, h and w sort.
        self._order = [0] + [
            1 + axis for axis in sorted(range(len(layout)), key=layout.__getitem__)
        ]
        channels, *sides = self._sizes

        if settings.compat_version == 1:
            scale = np.full(channels, 1 / 255 if space.dtype == np.uint8 else 1.0)
        else:
            scale = self._scale_of_bounds(space)
        self.register_buffer("scale", torch.tensor(scale).float()[:, None, None], persistent=False)
        self.moments = None
        if is_standardized(space, layout, settings):
            self.moments = RunningMoments((channels,))

        is_small = min(sides) < _SHORTEST_ATARI_SIDE
        convolutions = list(_SMALL_CONVOLUTIONS if is_small else _ATARI_CONVOLUTIONS)
        layers: list[nn.Module] = []
        while convolutions:
            out, kernel, stride, padding = convolutions.pop(0)
            layers += [initialized(nn.Conv2d(channels, out, kernel, stride, padding)), nn.ReLU()]
            channels = out
            sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
            if not convolutions and math.prod(sides) > _MOST_CELLS and settings.compat_version > 1:
                convolutions.append(_HALVING_CONVOLUTION)
        last = initialized(nn.Linear(channels * math.prod(sides), self.width))
        self.layers = nn.Sequential(*layers, nn.Flatten(), last, nn.ReLU())

    def forward(self, leaf: Tensor) -> Tensor:
        image = self._channels_first(leaf).float()
        if self.moments is None:
            image = image * self.scale
        else:
            image = self.moments.standardize(image.movedim(1, 3)).movedim(3, 1)
        features: Tensor = self.layers(image)
        return features

    def observe(self, leaf: Tensor, real: Tensor | None) -> None:
        """Updates each channel's moments, if there are any, from about 256 pixels of each image."""
        if self.moments is not None:
            pixels = self._channels_first(leaf).flatten(2)
            # An even stride could pick the same few columns of every row.
            stride = pixels.shape[2] // 256 | 1
            picked = pixels[:, :, ::stride].mT
            counted = None if real is None else real[:, None].expand(picked.shape[:2]).flatten()
            self.moments.update(picked.flatten(0, 1), counted)

    def _channels_first(self, leaf: Tensor) -> Tensor:
        """Returns a batch of images as [N, channels, height, width]."""
        return leaf.reshape(-1, *self._shape).permute(self._order).reshape(-1, *self._sizes)

    def _scale_of_bounds(self, space: spaces.Box) -> Array:
        """Returns what brings each channel's largest bound to 1, or 1 where it has no bound."""
        both = self._channels_first(torch.from_numpy(np.stack(real_bounds(space)))).numpy()
        largest = np.abs(both).max(axis=(0, 2, 3))
        return 1 / np.where((largest > 0) & np.isfinite(largest), largest, 1)
