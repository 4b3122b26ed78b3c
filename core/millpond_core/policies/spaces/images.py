"""Which entries of an observation are images, and how each image is read.

A *layout* has one letter for each axis: "h" and "w" for the height and the width, and "c" for any
other, such as colours or stacked frames. All the "c" axes together become the network's channels.

What the settings leave open is guessed from the observation space. A policy saves the result, so a
better guess changes only new policies.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gymnasium import spaces

from millpond_core.data.tree import KeyPath, dotted
from millpond_core.errors import ConfigError, suggest
from millpond_core.policies.settings import (
    FLAT,
    IMAGE_KEYS,
    STANDARDIZE,
    Convolution,
    NetworkSettings,
    Scale,
)
from millpond_core.policies.spaces.entries import Space, entries, real_bounds

_WHOLE_OBSERVATION = "obs"
# An array that is not uint8, or that has only two axes, could be a table of features. It is taken
# for an image only if both its sides are this long.
_SHORTEST_DOUBTFUL_SIDE = 32

_ATARI_CONVOLUTIONS = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))  # Mnih et al. (2015)
_SMALL_CONVOLUTIONS = ((16, 3, 1, 1), (32, 3, 2, 1))
_HALVING_CONVOLUTION = (64, 3, 2, 1)
_SHORTEST_ATARI_SIDE = 36
_MOST_CELLS = 400  # The last layer has weights for each cell, so a larger grid is halved again.

S = TypeVar("S", bound=NetworkSettings)


class Image(NamedTuple):
    """How one entry is read as an image.

    Attributes:
        layout: A letter for each axis.
        scale: What all the channels, or each of them, are multiplied by. Or it is `STANDARDIZE`.
        convolutions: The layers of its CNN. A user's encoder has none.
    """

    layout: str
    scale: Scale
    convolutions: tuple[Convolution, ...]


def find_images(observation: Space, settings: NetworkSettings) -> dict[KeyPath, Image]:
    """Returns how each image is read: as the settings say, or else as is guessed.

    Raises:
        ConfigError: One of the `IMAGE_KEYS` names no image, or does not fit the one that it names.
    """
    leaves = entries(observation)
    images = {}
    _check_names(settings, "images", "entry", leaves)
    for path, space in leaves.items():
        layout = settings.images.get(_name(path)) or _guess(space, settings)
        if layout != FLAT:
            images[path] = _image(_name(path), space, layout, settings)
    _check_names(settings, "image_scales", "image", images)
    _check_names(settings, "convolutions", "image", images)
    return images


def with_images_resolved(observation: Space, settings: S) -> S:
    """Returns settings whose `IMAGE_KEYS` leave nothing to be guessed."""
    images = {_name(path): each for path, each in find_images(observation, settings).items()}
    flat = {_name(path): FLAT for path, each in entries(observation).items() if _has_sides(each)}
    resolved = (
        flat | settings.images | {name: each.layout for name, each in images.items()},
        {name: each.scale for name, each in images.items()},
        {name: each.convolutions for name, each in images.items() if not settings.has_own_encoder},
    )
    return settings.model_copy(update=dict(zip(IMAGE_KEYS, resolved, strict=True)))


def is_standardized(space: Space, image: Image | None, settings: NetworkSettings) -> bool:
    """Tells whether running moments standardise an entry. `image` is None unless it is one."""
    if image:
        return image.scale == STANDARDIZE
    return settings.normalize_obs and isinstance(space, spaces.Box)


def sides_after(convolutions: Iterable[Convolution], sides: Sequence[int]) -> list[int]:
    """Returns the height and the width that these layers leave of an image's. Either may be 0."""
    for _, kernel, stride, padding in convolutions:
        sides = [side and max((side + 2 * padding - kernel) // stride + 1, 0) for side in sides]
    return list(sides)


def sizes(shape: Sequence[int], layout: str) -> tuple[int, int, int]:
    """Returns an image's channels, height and width."""
    channels = math.prod(size for size, letter in zip(shape, layout, strict=True) if letter == "c")
    return channels, shape[layout.index("h")], shape[layout.index("w")]


def guess_layout(shape: Sequence[int]) -> str:
    """Finds the two neighbouring axes that are most likely an image's sides.

    They are the two longest axes. Failing that they are a square, as on a board with many planes.
    """

    def likelihood(axis: int) -> tuple[bool, bool, int]:
        height, width = shape[axis : axis + 2]
        others = [*shape[:axis], *shape[axis + 2 :]]
        shorter = min(height, width)
        return shorter > max(others, default=0), height == width, shorter

    axis = max(range(len(shape) - 1), key=likelihood)
    return "c" * axis + "hw" + "c" * (len(shape) - axis - 2)


def _name(path: KeyPath) -> str:
    return dotted(path) or _WHOLE_OBSERVATION


def _has_sides(space: Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) >= 2


def _check_names(settings: NetworkSettings, key: str, noun: str, paths: Iterable[KeyPath]) -> None:
    known = [*map(_name, paths)]
    for name in getattr(settings, key):
        if name not in known:
            raise ConfigError(
                f'policy.{key} has "{name}", which is no {noun}{suggest(name, known)}'
            )


def _image(name: str, space: Space, layout: str, settings: NetworkSettings) -> Image:
    if not (isinstance(space, spaces.Box) and len(layout) == len(space.shape)):
        raise ConfigError(
            f'policy.images gives "{name}" the layout "{layout}", so it must be a Box of '
            f"{len(layout)} axes, but it is {space}"
        )
    channels, *sides = sizes(space.shape, layout)
    scale = settings.image_scales.get(name)
    if scale is None:
        scale = _guess_scale(space, layout, settings)
    if isinstance(scale, tuple) and len(scale) != channels:
        raise ConfigError(
            f'policy.image_scales gives "{name}" {len(scale)} numbers, but it has {channels} '
            "channels: give one number for each channel, or one for all"
        )
    if settings.has_own_encoder:
        return Image(layout, scale, ())
    convolutions = settings.convolutions.get(name, _guess_convolutions(sides))
    if 0 in sides_after(convolutions, sides):
        raise ConfigError(
            f'policy.convolutions leave nothing of "{name}", which is {sides[0]} x {sides[1]}: '
            "give it smaller kernels or strides, or more padding"
        )
    return Image(layout, scale, convolutions)


def _guess_scale(space: spaces.Box, layout: str, settings: NetworkSettings) -> Scale:
    """Brings each channel's largest bound to 1, and leaves a channel that has no bound alone."""
    reach = np.abs(real_bounds(space)).max(axis=0)
    if settings.normalize_obs and not np.isfinite(reach).all():
        return STANDARDIZE
    largest = reach.max(axis=(layout.index("h"), layout.index("w"))).ravel()
    scales = tuple((1 / np.where((largest > 0) & np.isfinite(largest), largest, 1)).tolist())
    return scales[0] if len(set(scales)) == 1 else scales


def _guess_convolutions(sides: Sequence[int]) -> tuple[Convolution, ...]:
    is_small = min(sides) < _SHORTEST_ATARI_SIDE
    convolutions: tuple[Convolution, ...] = _SMALL_CONVOLUTIONS if is_small else _ATARI_CONVOLUTIONS
    while math.prod(sides_after(convolutions, sides)) > _MOST_CELLS:
        convolutions += (_HALVING_CONVOLUTION,)
    return convolutions


def _guess(space: Any, settings: NetworkSettings) -> str:
    if settings.encoder == "mlp" or not _has_sides(space):
        return FLAT
    layout = guess_layout(space.shape)
    _, *sides = sizes(space.shape, layout)
    is_large = min(sides) >= _SHORTEST_DOUBTFUL_SIDE
    is_bytes = space.dtype == np.uint8
    if len(space.shape) == 2:
        # A float matrix counts only if it lies between 0 and 1, as a scaled grey frame does.
        is_grey = is_bytes or bool((space.low == 0).all() and (space.high == 1).all())
        looks_like_image = is_large and is_grey
    else:
        looks_like_image = is_large or is_bytes
    return layout if space.low.size and (looks_like_image or settings.encoder == "cnn") else FLAT
