"""Which entries of an observation are images, and which of an image's axes are its sides.

A *layout* has one letter for each axis: "h" and "w" for the height and the width, and "c" for any
other, such as colours or stacked frames. All the "c" axes together become the network's channels.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from millpond_core.data.tree import KeyPath, dotted
from millpond_core.errors import ConfigError, suggest
from millpond_core.policies.entries import Space, entries, real_bounds
from millpond_core.policies.settings import FLAT, NetworkSettings

_WHOLE_OBSERVATION = "obs"
# An array that is not uint8, or that has only two axes, could be a table of features. It is taken
# for an image only if both its sides are this long.
_SHORTEST_DOUBTFUL_SIDE = 32


def image_layouts(observation: Space, settings: NetworkSettings) -> dict[KeyPath, str]:
    """Returns the layout of each entry that is read as an image.

    Raises:
        ConfigError: `policy.images` names no entry, or gives one a layout that does not fit it.
    """
    by_name = {
        dotted(path) or _WHOLE_OBSERVATION: (path, space)
        for path, space in entries(observation).items()
    }
    for name in settings.images:
        if name not in by_name:
            known = suggest(name, by_name)
            raise ConfigError(f'policy.images has "{name}", which is no entry{known}')
    layouts = {}
    for name, (path, space) in by_name.items():
        layout = settings.images.get(name) or _guess(space, settings)
        if layout == FLAT:
            continue
        if not (isinstance(space, spaces.Box) and len(layout) == len(space.shape)):
            raise ConfigError(
                f'policy.images gives "{name}" the layout "{layout}", so it must be a Box of '
                f"{len(layout)} axes, but it is {space}"
            )
        layouts[path] = layout
    return layouts


def is_standardized(space: Space, layout: str | None, settings: NetworkSettings) -> bool:
    """Tells whether running moments standardise an entry. An image with bounds is only scaled."""
    if not (settings.normalize_obs and isinstance(space, spaces.Box)):
        return False
    if layout is None:
        return True
    return settings.compat_version > 1 and not np.isfinite(real_bounds(space)).all()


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


def _guess(space: Any, settings: NetworkSettings) -> str:
    if settings.encoder == "mlp" or not isinstance(space, spaces.Box) or len(space.shape) < 2:
        return FLAT
    if settings.compat_version == 1:
        return _guess_of_version_1(space, settings)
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


def _guess_of_version_1(space: spaces.Box, settings: NetworkSettings) -> str:
    shape = space.shape
    if len(shape) == 2 and settings.encoder == "cnn":
        return "hw"
    if len(shape) == 3 and (settings.encoder == "cnn" or space.dtype == np.uint8):
        return "hwc" if shape[2] < shape[0] else "chw"
    return FLAT
