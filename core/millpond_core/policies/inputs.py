"""What the entries of an observation are for: action masks, sets of bodies, the critic alone."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from gymnasium import spaces

from millpond_core.errors import ConfigError, suggest
from millpond_core.policies.settings import ACTION_MASK
from millpond_core.spaces import KIND, Branching, Spaces
from millpond_core.tree import Path, dotted, flatten


class Choice(NamedTuple):
    """A discrete part of an action that has a mask."""

    action: Path
    mask: Path  # in the observation; for several choices, their masks are end to end
    sizes: npt.NDArray[np.int64]
    starts: npt.NDArray[np.int64]
    kind: int | None  # the kind of action whose parameter it is


def entries(space: spaces.Space[Any], names: Iterable[str], key: str) -> list[Path]:
    """The leaves at or under some dotted names, which the setting `key` gave."""
    leaves, found = flatten(space), []
    for name in names:
        if not (under := _under(leaves, name)):
            known = suggest(name, map(dotted, filter(None, leaves)))
            raise ConfigError(f'{key} has "{name}", but observations have no such entry{known}')
        found += under
    return found


def masked_choices(both: Spaces, name: str | None) -> list[Choice]:
    """The entry of the default name may be absent, and is then no mask."""
    leaves, actions = flatten(both.observation), flatten(both.action)
    if name is None or (name == ACTION_MASK and not _under(leaves, name)):
        return []
    branches = [*both.action.branches] if isinstance(both.action, Branching) else []
    choices = []
    for mask in entries(both.observation, [name], "policy.action_mask"):
        part = mask[name.count(".") + 1 :] or ((KIND,) if branches else ())
        space = actions.get(part)
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            raise ConfigError(
                f'"{dotted(mask)}" masks no discrete part of {both.action}; '
                'if it is no action mask, set policy.action_mask = "none"'
            )
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        if leaves[mask].shape != (sizes.sum(),):
            raise ConfigError(
                f'the action mask "{dotted(mask)}" has shape {list(leaves[mask].shape)}, '
                f"but {space} needs [{sizes.sum()}]"
            )
        kind = branches.index(part[0]) if part and part != (KIND,) else None
        choices.append(Choice(part, mask, sizes, np.ravel(space.start), kind))
    return choices


def body_sets(space: spaces.Space[Any], named: Mapping[str, str]) -> dict[Path, list[Path]]:
    """Each set's mask, with the entries that have a row for each of its bodies.

    They are those `named`, and each X of two axes that has an X_mask of its length beside it.
    """
    leaves = flatten(space)
    masks: dict[Path, Path] = {}
    for path, leaf in leaves.items():
        beside = (*path[:-1], f"{path[-1]}_mask") if path else None
        if len(leaf.shape) == 2 and beside in leaves and leaves[beside].shape == leaf.shape[:1]:
            masks[path] = beside
    for name, mask_name in named.items():
        mask, *more = entries(space, [mask_name], "policy.sets")
        for path in entries(space, [name], "policy.sets"):
            if more or leaves[mask].shape != leaves[path].shape[:1] or not leaves[path].shape:
                raise ConfigError(
                    f'policy.sets: "{mask_name}" must have one flag for each row of '
                    f'"{dotted(path)}", whose shape is {list(leaves[path].shape)}'
                )
            if path != mask:
                masks[path] = mask
    sets: dict[Path, list[Path]] = {}
    for path, mask in sorted(masks.items()):
        sets.setdefault(mask, []).append(path)
    return sets


def _under(leaves: Iterable[Path], name: str) -> list[Path]:
    return [path for path in leaves if path and f"{dotted(path)}.".startswith(f"{name}.")]
