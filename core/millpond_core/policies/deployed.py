"""A policy as it is used after training: from an environment's observation to its next action.

`Policy.predict` and the exported files both go through `act_for_env`, so that they agree.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from millpond_core.data.arrays import Array, to_numpy, widened
from millpond_core.data.tree import KeyPath, Tree, at, dotted, flatten, map_tree, nest
from millpond_core.errors import MillpondError
from millpond_core.policies.entries import (
    Space,
    bounds,
    entries,
    fits,
    from_env,
    row_of,
    to_env,
    without,
)
from millpond_core.policies.modes import as_when_acting
from millpond_core.tensors.convert import device_of, where_lanes

if TYPE_CHECKING:
    from millpond_core.policies.base import Policy


def needed_space(policy: "Policy") -> Space:
    """Returns the observation space without the entries that only the critic sees."""
    space = policy.observation_space
    left_out = policy._critic_only
    in_a_dict = [path for path in left_out if isinstance(_parent(space, path), spaces.Dict)]
    return without(space, [dotted(path) for path in in_a_dict])


def act_for_env(
    policy: "Policy", obs: Tree, state: Tree, episode_start: Tensor | None, deterministic: bool
) -> tuple[Tree, Tree]:
    """Returns actions that lie in the action space, and the next state. All are [N, ...] tensors.

    Where `episode_start` is set, the policy's initial state takes the place of `state`.
    """
    if episode_start is not None:
        fresh = map_tree(lambda leaf: leaf.to(episode_start.device), policy.initial_state(1))
        state = where_lanes(episode_start, fresh, state)
    action, _, state = policy.act(obs, state, deterministic=deterministic)
    parts = entries(policy.action_space).items()
    return nest({path: _inside(space, at(action, path)) for path, space in parts}), state


@torch.no_grad()
def predict(
    policy: "Policy", obs: Any, state: Tree | None, episode_start: Any, deterministic: bool
) -> tuple[Any, Tree | None]:
    """Does what `Policy.predict` says."""
    arrays, is_batch = _as_batch(needed_space(policy), obs)
    count = len(next(iter(arrays.values())))
    device = device_of(policy)

    def on_device(array: Any) -> Tensor:
        return torch.tensor(array, device=device)

    initial = map_tree(lambda leaf: leaf.to(device, copy=True), policy.initial_state(count))
    if state is None:
        state = initial
    else:
        state = map_tree(lambda leaf: on_device(leaf if is_batch else np.array([leaf])), state)
        if map_tree(Tensor.size, state) != map_tree(Tensor.size, initial):
            raise MillpondError(
                "this state does not go with these observations: give the one that the last call "
                "returned, or None to start"
            )
    starts = None
    if episode_start is not None:
        starts = on_device(np.broadcast_to(episode_start, count).astype(bool))
    with as_when_acting(policy):
        tensors = map_tree(on_device, nest(arrays))
        action, state = act_for_env(policy, tensors, state, starts, deterministic)

    action, state = map_tree(to_numpy, action), map_tree(to_numpy, state)
    if not is_batch:
        action, state = row_of(action, 0), row_of(state, 0)
    return to_env(policy.action_space, action, is_batch), state if flatten(state) else None


def _as_batch(space: Space, obs: Any) -> tuple[dict[KeyPath, Any], bool]:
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
