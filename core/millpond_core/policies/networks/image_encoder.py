"""The convolutional network that encodes one image of an observation."""

import math

import torch
from gymnasium import spaces
from torch import Tensor, nn

from millpond_core.policies.networks.mlp import initialized
from millpond_core.policies.networks.normalize import RunningMoments
from millpond_core.policies.settings import STANDARDIZE, NetworkSettings
from millpond_core.policies.spaces.images import Image, sides_after, sizes

# What is left of an image without its mean is faint, so it gets this many times the image's scale.
_GAIN_WITHOUT_THE_MEAN = 8
_IMAGES_FOR_THE_MEAN = 64  # The mean image takes in about this many of each batch.


class ImageEncoder(nn.Module):
    """Scales an image, and maps it through convolutions and one layer to `width` features.

    Attributes:
        scale: What each channel is multiplied by, [channels, 1, 1].
        moments: Each channel's moments, if they are used instead of `scale`.
        background: Each pixel's moments, if the mean image is subtracted.
    """

    static = True
    scale: Tensor

    def __init__(self, space: spaces.Box, image: Image, settings: NetworkSettings) -> None:
        super().__init__()
        layout = image.layout
        self.width = settings.cnn_features
        self._shape = space.shape
        self._sizes = sizes(space.shape, layout)
        # The axes of a batch of images, in the order channels, height, width, as c, h and w sort.
        self._order = [0] + [
            1 + axis for axis in sorted(range(len(layout)), key=layout.__getitem__)
        ]
        channels, *sides = self._sizes

        scale = torch.ones(channels) * torch.tensor(
            1 if image.scale == STANDARDIZE else image.scale
        )
        self.background = None
        if settings.normalize_images:
            self.background = RunningMoments((channels, *sides))
            scale *= _GAIN_WITHOUT_THE_MEAN
        self.register_buffer("scale", scale[:, None, None], persistent=False)
        self.moments = RunningMoments((channels,)) if image.scale == STANDARDIZE else None

        layers: list[nn.Module] = []
        for out, kernel, stride, padding in image.convolutions:
            layers += [initialized(nn.Conv2d(channels, out, kernel, stride, padding)), nn.ReLU()]
            channels = out
        cells = math.prod(sides_after(image.convolutions, sides))
        last = initialized(nn.Linear(channels * cells, self.width))
        self.layers = nn.Sequential(*layers, nn.Flatten(), last, nn.ReLU())

    def forward(self, leaf: Tensor) -> Tensor:
        image = self._without_background(self._channels_first(leaf))
        if self.moments is None:
            image = image * self.scale
        else:
            image = self.moments.standardize(image.movedim(1, 3)).movedim(3, 1)
        features: Tensor = self.layers(image)
        return features

    def observe(self, leaf: Tensor, real: Tensor | None) -> None:
        """Updates the mean image, and each channel's moments from about 256 pixels an image."""
        if self.background is not None:
            some = slice(None, None, len(leaf) // _IMAGES_FOR_THE_MEAN | 1)
            images = self._channels_first(leaf[some])
            self.background.update(images, None if real is None else real[some])
        if self.moments is not None:
            pixels = self._without_background(self._channels_first(leaf)).flatten(2)
            # An even stride could pick the same few columns of every row.
            stride = pixels.shape[2] // 256 | 1
            picked = pixels[:, :, ::stride].mT
            counted = None if real is None else real[:, None].expand(picked.shape[:2]).flatten()
            self.moments.update(picked.flatten(0, 1), counted)

    def _without_background(self, images: Tensor) -> Tensor:
        return images.float() if self.background is None else images.float() - self.background.mean

    def _channels_first(self, leaf: Tensor) -> Tensor:
        """Returns a batch of images as [N, channels, height, width]."""
        return leaf.reshape(-1, *self._shape).permute(self._order).reshape(-1, *self._sizes)
