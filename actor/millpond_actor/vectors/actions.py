"""The check that every lane's action passes before any lane moves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium import spaces

from millpond_core.errors import EnvError
from millpond_core.spaces import KIND, Branching
from millpond_core.tree import Tree


def legal(actions: Tree, space: spaces.Space[Any], lanes: int) -> Tree:
    """A copy in the space's dtypes. A plain Box is clipped; what is recorded stays as drawn."""
    if not isinstance(space, Branching):
        return _array(actions, space, lanes, "action", clip=True)
    if not isinstance(actions, Mapping) or actions.keys() != space.keys():
        found = list(actions) if isinstance(actions, Mapping) else type(actions).__name__
        raise EnvError(f"actions must be a dict with the keys {list(space)}, not {found}")
    checked = {KIND: _array(actions[KIND], space[KIND], lanes, "kind of action")}
    for number, (name, branch) in enumerate(space.branches.items()):
        if branch is not None:
            idle = checked[KIND] != number
            checked[name] = _array(actions[name], branch, lanes, f'action "{name}"', idle)
    return checked


def _array(
    given: Any, space: Any, lanes: int, noun: str, idle: Any = None, clip: bool = False
) -> npt.NDArray[Any]:
    """The rows that are `idle` may hold anything, and are set to the space's lowest."""
    try:
        values = np.asarray(given)
    except ValueError:
        raise EnvError(f"each lane's {noun} must have the shape {list(space.shape)}") from None
    if values.shape != (lanes, *space.shape) or values.dtype.kind not in "biuf":
        raise EnvError(
            f"{lanes} lanes of {space} need numbers of shape {[lanes, *space.shape]}, "
            f"not {values.dtype}{list(values.shape)}"
        )
    is_box = isinstance(space, spaces.Box)
    low = space.low if is_box else space.start
    high = space.high if is_box else low + getattr(space, "nvec", getattr(space, "n", 0)) - 1
    if idle is not None:
        values = np.where(idle.reshape(-1, *[1] * len(space.shape)), low, values)
    fits = np.isfinite(values) if is_box and clip else (values >= low) & (values <= high)
    if not is_box and values.dtype.kind == "f":
        fits &= values == np.rint(values)
    if not fits.all():
        lane = int(np.argwhere(~fits)[0, 0])
        raise EnvError(f"the {noun} of lane {lane} is {values[lane]}, not in {space}", lane)
    if is_box:
        values = np.clip(values if space.dtype.kind == "f" else np.rint(values), low, high)
    return values.astype(space.dtype)
