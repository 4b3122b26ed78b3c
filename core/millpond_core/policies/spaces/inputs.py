"""The roles of an observation's entries: action masks, sets of bodies, and the critic's inputs."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from gymnasium import spaces

from millpond_core.data.tree import KeyPath, dotted
from millpond_core.errors import ConfigError, suggest
from millpond_core.policies.settings import (
    ACTION_MASK,
    PRIVILEGED_GROUPS,
    NetworkSettings,
    PolicySettings,
)
from millpond_core.policies.spaces.entries import entries
from millpond_core.policies.spaces.images import Image, find_images, is_standardized, sizes
from millpond_core.policies.spaces.supported import KIND, Branching, Spaces


class MaskedChoice(NamedTuple):
    """A discrete part of an action that has a mask.

    Attributes:
        action: Where the part is in the action.
        mask: Where its mask is in the observation. A MultiDiscrete's masks lie end to end.
        sizes: How many options each choice has. A Discrete is one choice.
        starts: The lowest value of each choice.
        kind: The kind of `Branching` action whose parameter it is, or None.
    """

    action: KeyPath
    mask: KeyPath
    sizes: npt.NDArray[np.int64]
    starts: npt.NDArray[np.int64]
    kind: int | None

    @property
    def offsets(self) -> npt.NDArray[np.int64]:
        """Where each choice's options begin in the mask."""
        return np.cumsum(self.sizes) - self.sizes

    def forbids(self, mask: npt.NDArray[Any], action: npt.NDArray[Any]) -> npt.NDArray[np.bool_]:
        """Returns which of an action's choices a [..., options] mask forbids, as [..., choices]."""
        chosen = action.reshape(*mask.shape[:-1], -1).astype(np.int64)
        index = np.clip(chosen - self.starts, 0, self.sizes - 1) + self.offsets
        return ~np.take_along_axis(mask, index, -1).astype(np.bool_)


def critic_only_names(space: spaces.Space[Any], settings: PolicySettings) -> tuple[str, ...]:
    """Returns `policy.critic_only`, if the policy has it. Its default names may be absent."""
    names: tuple[str, ...] = getattr(settings, "critic_only", ())
    if names == PRIVILEGED_GROUPS:
        return tuple(name for name in names if _under(entries(space), name))
    return names


def critic_only_entries(space: spaces.Space[Any], settings: PolicySettings) -> list[KeyPath]:
    """Returns the entries that `policy.critic_only` names."""
    return _entries(space, critic_only_names(space, settings), "policy.critic_only")


def condition_entries(space: spaces.Space[Any], settings: PolicySettings) -> list[KeyPath]:
    """Returns the entries that `policy.conditions` names, if the policy has that setting.

    Only the critic sees a condition, and it must stay the same throughout an episode.
    """
    return _entries(space, getattr(settings, "conditions", ()), "policy.conditions")


def masked_choices(both: Spaces, name: str | None) -> list[MaskedChoice]:
    """Returns the parts of the action that the observation's entry `name` masks.

    The entry may be absent only if it has the default name.

    Raises:
        ConfigError: There is no such entry, or it does not fit the action space.
    """
    leaves = entries(both.observation)
    if name is None or (name == ACTION_MASK and not _under(leaves, name)):
        return []
    actions = entries(both.action)
    branches = list(both.action.branches) if isinstance(both.action, Branching) else []
    choices = []
    for mask in _entries(both.observation, [name], "policy.action_mask"):
        part = mask[len(name.split(".")) :]
        if branches and not part:
            part = (KIND,)  # A lone mask of branching actions is for their kinds.
        space = actions.get(part)
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            raise ConfigError(
                f'"{dotted(mask)}" masks no discrete part of {both.action}; '
                'if it is no action mask, set policy.action_mask = "none"'
            )
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        counts = counts.astype(np.int64)
        if leaves[mask].shape != (counts.sum(),):
            raise ConfigError(
                f'the action mask "{dotted(mask)}" has shape {list(leaves[mask].shape)}, '
                f"but {space} needs [{counts.sum()}]"
            )
        kind = branches.index(part[0]) if branches and part != (KIND,) else None
        starts = np.ravel(space.start).astype(np.int64)
        choices.append(MaskedChoice(action=part, mask=mask, sizes=counts, starts=starts, kind=kind))
    return choices


def body_sets(space: spaces.Space[Any], named: Mapping[str, str]) -> dict[KeyPath, list[KeyPath]]:
    """Finds the sets of bodies: padded entries with a row for each body, and a mask of real rows.

    An entry is in a set if `named` gives it a mask. So is an entry X of two axes that has an entry
    X_mask of its length beside it.

    Returns:
        The entries of each set, by the set's mask.

    Raises:
        ConfigError: `named` has an unknown entry, or a mask that does not fit its entry.
    """
    leaves = entries(space)
    masks: dict[KeyPath, KeyPath] = {}
    for path, leaf in leaves.items():
        beside = (*path[:-1], f"{path[-1]}_mask") if path else None
        if len(leaf.shape) == 2 and beside in leaves and leaves[beside].shape == leaf.shape[:1]:
            masks[path] = beside
    for name, mask_name in named.items():
        mask, *more = _entries(space, [mask_name], "policy.sets")
        for path in _entries(space, [name], "policy.sets"):
            if more or leaves[mask].shape != leaves[path].shape[:1] or not leaves[path].shape:
                raise ConfigError(
                    f'policy.sets: "{mask_name}" must have one flag for each row of '
                    f'"{dotted(path)}", whose shape is {list(leaves[path].shape)}'
                )
            if path != mask:
                masks[path] = mask
    sets: dict[KeyPath, list[KeyPath]] = {}
    for path, mask in sorted(masks.items()):
        sets.setdefault(mask, []).append(path)
    return sets


def set_masks(space: spaces.Space[Any], settings: PolicySettings) -> dict[KeyPath, KeyPath]:
    """Returns the mask of each entry that is in a set of bodies."""
    sets = body_sets(space, settings.sets if isinstance(settings, NetworkSettings) else {})
    return {member: mask for mask, members in sets.items() for member in members}


def standardized_entries(space: spaces.Space[Any], settings: NetworkSettings) -> set[KeyPath]:
    """Returns the entries that a built-in policy standardises with running moments."""
    images = find_images(space, settings)
    in_sets = set_masks(space, settings)
    leaves = entries(space)
    paths = {
        path
        for path, entry in leaves.items()
        if is_standardized(entry, None if path in in_sets else images.get(path), settings)
    }
    if not settings.has_own_encoder:
        return paths
    # A user's network may look whole numbers up in a table, and needs its masks as they are.
    masks = {*in_sets.values(), *_under(leaves, settings.action_mask or "")}
    return {path for path in paths - masks if leaves[path].dtype.kind == "f"}


def describe_inputs(both: Spaces, settings: PolicySettings) -> dict[str, str]:
    """Says of each entry of the observation, by its field's name, how the policy reads it."""
    observation = both.observation
    words: dict[KeyPath, list[str]] = {
        path: [f"{space.dtype}{list(space.shape)}"] for path, space in entries(observation).items()
    }
    in_sets = set_masks(observation, settings)
    for member, mask in in_sets.items():
        words[member].append(f'a set, masked by "{dotted(mask)}"')
    if isinstance(settings, NetworkSettings):
        images = find_images(observation, settings)
        for path, space in entries(observation).items():
            if settings.has_own_encoder:
                words[path].append(f'for the encoder "{settings.encoder}"')
            elif path in in_sets.values():
                words[path].append("a set's mask")
            elif path not in in_sets:
                words[path].append(_how_it_is_read(space, images.get(path)))
        for path in standardized_entries(observation, settings) - {*in_sets.values()}:
            words[path].append("standardised")
    for choice in masked_choices(both, settings.action_mask):
        words[choice.mask].append("an action mask")
    for path in critic_only_entries(observation, settings):
        words[path].append("for the critic only")
    for path in condition_entries(observation, settings):
        words[path].append("a condition, for the critic only")
    return {dotted(("obs", *path)): ", ".join(each) for path, each in words.items()}


def _how_it_is_read(space: spaces.Space[Any], image: Image | None) -> str:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return "one-hot"
    if image is None:
        return "flat numbers"
    layout = image.layout
    channels, height, width = sizes(space.shape or (), layout)
    plural = "" if channels == 1 else "s"
    return f'an image for a CNN ("{layout}": {height} x {width}, {channels} channel{plural})'


def _entries(space: spaces.Space[Any], names: Iterable[str], key: str) -> list[KeyPath]:
    """Returns the leaves at or under some dotted names, which the config key `key` gave."""
    leaves = entries(space)
    found = []
    for name in names:
        under = _under(leaves, name)
        if not under:
            known = suggest(name, [dotted(path) for path in leaves if path])
            raise ConfigError(f'{key} has "{name}", but observations have no such entry{known}')
        found += under
    return found


def _under(leaves: Iterable[KeyPath], name: str) -> list[KeyPath]:
    return [path for path in leaves if path and f"{dotted(path)}.".startswith(f"{name}.")]
