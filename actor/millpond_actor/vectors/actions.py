"""The check that every lane's action passes before any lane moves."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from millpond_core.data.arrays import Array
from millpond_core.data.tree import Tree, at, dotted, nest
from millpond_core.errors import EnvError, MillpondError
from millpond_core.policies.spaces.entries import bounds, entries, from_env, parts
from millpond_core.policies.spaces.supported import KIND, Branching


def action_checker(space: spaces.Space[Any], lanes: int) -> Callable[[Tree], Tree]:
    """Returns a function that checks [lanes, ...] actions, and copies them in the space's dtypes.

    For a Box that is no branch, the copy is clipped, so what an actor records stays as it was
    drawn. Any other action that is outside its space makes the function raise `EnvError`.
    """
    if isinstance(space, Branching):
        return _BranchingChecker(space, lanes).check
    if parts(space) is not None:
        return _NestedChecker(space, lanes).check
    return _ArrayChecker(space, lanes, "action", clip=True).check


class _NestedChecker:
    def __init__(self, space: spaces.Space[Any], lanes: int) -> None:
        self._space = space
        self._checkers = {
            path: _ArrayChecker(entry, lanes, f'action "{dotted(path)}"', clip=True)
            for path, entry in entries(space).items()
        }

    def check(self, actions: Tree) -> Tree:
        try:
            tree = from_env(self._space, actions, batched=True)
        except MillpondError as error:
            raise EnvError(f"the actions do not fit: {error}") from None
        return nest({path: each.check(at(tree, path)) for path, each in self._checkers.items()})


class _BranchingChecker:
    def __init__(self, space: Branching, lanes: int) -> None:
        self._space = space
        self._kind = _ArrayChecker(space[KIND], lanes, "kind of action")
        self._branches = []
        for kind, (name, branch) in enumerate(space.branches.items()):
            if branch is not None:
                checker = _ArrayChecker(branch, lanes, f'action "{name}"')
                self._branches.append((kind, name, checker))

    def check(self, actions: Tree) -> Tree:
        if not isinstance(actions, Mapping) or actions.keys() != self._space.keys():
            found = list(actions) if isinstance(actions, Mapping) else type(actions).__name__
            raise EnvError(f"actions must be a dict with the keys {list(self._space)}, not {found}")
        checked = {KIND: self._kind.check(actions[KIND])}
        for kind, name, checker in self._branches:
            checked[name] = checker.check(actions[name], unused=checked[KIND] != kind)
        return checked


class _ArrayChecker:
    """Checks the actions of a space that is not nested. Its messages call one a `noun`."""

    def __init__(self, space: Any, lanes: int, noun: str, clip: bool = False) -> None:
        self._space = space
        self._lanes = lanes
        self._noun = noun
        self._is_box = isinstance(space, spaces.Box)
        self._clips = clip and self._is_box
        self._low, self._high = bounds(space)

    def check(self, given: Any, unused: Array | None = None) -> Array:
        """The lanes that are `unused` may hold anything, and get the space's lowest value."""
        space = self._space
        try:
            values = np.asarray(given)
        except ValueError:
            shape = list(space.shape)
            raise EnvError(f"each lane's {self._noun} must have the shape {shape}") from None
        if values.shape != (self._lanes, *space.shape) or values.dtype.kind not in "biuf":
            raise EnvError(
                f"{self._lanes} lanes of {space} need numbers of shape "
                f"{[self._lanes, *space.shape]}, not {values.dtype}{list(values.shape)}"
            )
        if unused is not None:
            values = np.where(unused.reshape(-1, *[1] * len(space.shape)), self._low, values)
        fits = (
            np.isfinite(values) if self._clips else (values >= self._low) & (values <= self._high)
        )
        if not self._is_box and values.dtype.kind == "f":
            fits &= values == np.rint(values)
        if not fits.all():
            lane = int(np.argwhere(~fits)[0, 0])
            message = f"the {self._noun} of lane {lane} is {values[lane]}, not in {space}"
            raise EnvError(message, lane)
        if self._is_box:
            if space.dtype.kind != "f":
                values = np.rint(values)
            values = np.clip(values, self._low, self._high)
        return values.astype(space.dtype)
