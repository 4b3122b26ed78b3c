"""Checks the observations that users give a trained policy, and fits its actions to their space."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from millpond_core.data.arrays import Array, to_numpy, widened
from millpond_core.data.tree import KeyPath, Tree, at, dotted, nest
from millpond_core.errors import MillpondError
from millpond_core.policies.spaces.entries import (
    Space,
    bounds,
    entries,
    fits,
    from_env,
    without,
)


def without_entries(space: Space, left_out: Collection[KeyPath]) -> Space:
    """Returns a space without those of these entries that are in a Dict."""
    in_a_dict = [path for path in left_out if isinstance(_parent(space, path), spaces.Dict)]
    return without(space, [dotted(path) for path in in_a_dict])


def as_batch(space: Space, obs: Any) -> tuple[dict[KeyPath, Any], bool]:
    """Returns each entry as an [N, ...] array, and whether `obs` was a batch already."""
    shapes: dict[str, list[int]] = {}
    for is_batch in (False, True):
        try:
            tree = from_env(space, obs, is_batch)
        except MillpondError:
            if is_batch:
                raise
            continue  # A batch of OneOf values is laid out otherwise than one value.
        try:
            arrays = {path: widened(to_numpy(at(tree, path))) for path in entries(space)}
        except ValueError:
            raise MillpondError(
                "predict() needs an observation, and this is no array: reset() returns (obs, info)"
            ) from None
        shapes = {dotted(("obs", *path)): list(array.shape) for path, array in arrays.items()}
        if not is_batch:
            arrays = {path: array[None] for path, array in arrays.items()}
        count = next(iter(arrays.values())).shape[:1]
        if count and all(arrays[p].shape == (*count, *s.shape) for p, s in entries(space).items()):
            return {p: _cast(p, arrays[p], s) for p, s in entries(space).items()}, is_batch
    wanted = {dotted(("obs", *path)): list(entry.shape) for path, entry in entries(space).items()}
    raise MillpondError(
        f"predict() needs one observation with the shapes {wanted}, or a batch of them, "
        f"but this has {shapes}"
    )


def _cast(path: KeyPath, values: Array, space: Any) -> Array:
    """Gives an entry its space's dtype, unless the numbers would then mean something else."""
    if (
        not fits(values, space.dtype)
        or _overflows(values, space)
        or _is_on_another_scale(values, space)
    ):
        is_real = values.dtype.kind in "biuf" and values.size
        span = f" from {values.min():.4g} to {values.max():.4g}" if is_real else ""
        raise MillpondError(
            f'predict() got "{dotted(("obs", *path))}" as {values.dtype}{span}, but the policy was '
            f"trained on {space}: give it with the dtype and the scale that the environment has"
        )
    return values.astype(space.dtype)


def _overflows(values: Array, space: Any) -> bool:
    if values.dtype == space.dtype or space.dtype.kind != "f":
        return False
    return bool((np.isfinite(values) & (np.abs(values) > np.finfo(space.dtype).max)).any())


def _is_on_another_scale(values: Array, space: Any) -> bool:
    """Recognises bytes in place of scaled pixels, and scaled pixels that are all 0 or 1."""
    low, high = bounds(space)
    if values.dtype == np.uint8 and space.dtype.kind == "f":
        return bool(((values < low) | (values > high)).any())
    has_pixels = space.dtype == np.uint8 and len(space.shape) > 1 and np.all(high == 255)
    return bool(has_pixels and values.dtype.kind == "f" and values.max(initial=0) == 1)


def fitted(space: Space, action: Tree) -> Tree:
    """Returns [N, ...] actions that lie in their space, and have its dtypes."""
    return nest({path: _inside(part, at(action, path)) for path, part in entries(space).items()})


def _inside(space: Any, action: Tensor) -> Tensor:
    """Clips and rounds one part of the actions, as a vector does before it steps."""
    if isinstance(space, spaces.Box):
        if space.dtype.kind != "f" and action.is_floating_point():
            action = action.round()
        low, high = (torch.tensor(bound, device=action.device) for bound in (space.low, space.high))
        action = action.clamp(low.to(action.dtype), high.to(action.dtype))
    return action.to(getattr(torch, str(space.dtype)))


def _parent(space: Any, path: KeyPath) -> Any:
    for key in path[:-1]:
        space = space[key] if isinstance(space, spaces.Dict) else space.spaces[int(key)]
    return space
