"""Finds observations that a policy cannot make sense of. Actors and check-env both use it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from millpond_actor.vectors.base import Flags
from millpond_core.data.arrays import DTYPES, Array
from millpond_core.data.placed import dtype_name
from millpond_core.data.tree import KeyPath, Tree, at, dotted
from millpond_core.errors import ChunkError, ConfigError
from millpond_core.policies.settings import NetworkSettings, PolicySettings
from millpond_core.policies.spaces.entries import Space, bounds, entries, fits
from millpond_core.policies.spaces.inputs import set_masks, standardized_entries
from millpond_core.tensors.transfer import upload


def last_of_their_lanes(columns: Tree) -> Array:
    """Marks the real steps of a chunk, [T, B], that have no real one in the next row."""
    real = ~columns.get("skip", np.zeros_like(columns["terminated"]))
    last: Array = real.copy()
    last[:-1] &= ~real[1:]
    return last


class ObservationChecks:
    """Checks only what a policy uses.

    The padding of a set may hold anything, and so may a terminated episode's final observation.

    Args:
        space: The observation space.
        settings: The policy's settings.
        warn: Is called once for each entry and each fault that training can go on with.
    """

    def __init__(self, space: Space, settings: PolicySettings, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._warned: set[tuple[KeyPath, str]] = set()
        self._set_masks = set_masks(space, settings)
        self._entries = entries(space)
        self._floats = [path for path, entry in self._entries.items() if entry.dtype.kind == "f"]
        self._discrete = [
            path
            for path, entry in self._entries.items()
            if isinstance(entry, spaces.Discrete | spaces.MultiDiscrete)
        ]
        # These have bounds that their dtype does not keep by itself.
        self._boxes = [
            path
            for path, entry in self._entries.items()
            if path not in self._discrete and _can_be_left(entry)
        ]
        self._bounds_on_gpu: dict[KeyPath, list[torch.Tensor]] = {}
        self._standardized = None  # It is not known what a user's policy does with its input.
        if isinstance(settings, NetworkSettings) and not settings.has_own_encoder:
            self._standardized = standardized_entries(space, settings)

    def check_chunk(self, columns: Tree) -> None:
        """Checks the [T, B, ...] columns of a chunk.

        Raises:
            ChunkError: The built-in policy would be given a number that is not finite.
            ConfigError: An observation has numbers that its space's dtype cannot hold.
        """
        real = ~columns.get("skip", np.zeros_like(columns["terminated"]))
        self.check_acted_on(columns["obs"], real)
        self._check_against_spaces(columns["obs"], real)
        # `next_obs` is checked where a value bootstraps from it. Elsewhere it is the following
        # step's `obs`, or is never used.
        bootstrapped = columns["truncated"] | last_of_their_lanes(columns)
        bootstrapped &= real & ~columns["terminated"] & (columns.get("censored", 0) == 0)
        self._check_finite(columns["next_obs"], bootstrapped)

    def doubts(self, columns: Tree) -> Iterator[torch.Tensor]:
        """Looks at columns on a GPU, with no wait. Yields flags that are tensors there.

        Unless one of them is true, `check_chunk` would have nothing new to say.
        """
        goes_on = ~columns["terminated"]
        for path, space in self._entries.items():
            values = at(columns["obs"], path)
            dtype = DTYPES[dtype_name(values)]
            if dtype != space.dtype and not dtype.kind == space.dtype.kind == "f":
                yield goes_on.new_ones(())
            if path in self._floats and (path, "finite") not in self._warned:
                yield self._any_used(path, ~values.isfinite(), columns["obs"])
                following = ~at(columns["next_obs"], path).isfinite()
                yield self._any_used(
                    path, following & _spread(goes_on, following), columns["next_obs"]
                )
            if path in (*self._discrete, *self._boxes) and (path, "outside") not in self._warned:
                if path not in self._bounds_on_gpu:
                    exact = [np.asarray(each, np.float64) for each in bounds(space)]
                    self._bounds_on_gpu[path] = upload(exact, values.device)
                (low, high), numbers = self._bounds_on_gpu[path], values.double()
                yield self._any_used(path, (numbers < low) | (numbers > high), columns["obs"])

    def _any_used(self, path: KeyPath, wrong: torch.Tensor, obs: Tree) -> torch.Tensor:
        if path in self._set_masks:
            wrong = wrong & _spread(at(obs, self._set_masks[path]).bool(), wrong)
        return wrong.any()

    def check_acted_on(self, obs: Tree, used: Flags) -> None:
        """Checks the observations that `used` marks, along their leading axes."""
        self._check_finite(obs, used)
        for path in self._discrete:
            space = self._entries[path]
            found = self._first(path, self._outside(obs, path), obs, used)
            if found is not None:
                self._warn_once(
                    path,
                    "outside",
                    f"{name_of(path)} is {found}, which is outside {space}. A built-in policy "
                    "cannot tell such values apart: declare a space that holds them all",
                )

    def are_unusable(self, obs: Tree) -> Flags:
        """Tells which of [N, ...] observations are not finite, or lie outside a discrete space."""
        count = len(at(obs, next(iter(self._entries))))
        wrong = [~np.isfinite(at(obs, path)) for path in self._floats]
        wrong += [self._outside(obs, path) for path in self._discrete]
        unusable = np.zeros(count, bool)
        for flags in wrong:
            unusable |= flags.any(axis=tuple(range(1, flags.ndim)))
        return unusable

    def _check_against_spaces(self, obs: Tree, used: Flags) -> None:
        for path, space in self._entries.items():
            values = at(obs, path)
            is_box_of_another_dtype = isinstance(space, spaces.Box) and values.dtype != space.dtype
            if is_box_of_another_dtype and not fits(values[used], space.dtype):
                raise ConfigError(
                    f"{name_of(path)} is {values.dtype}, with numbers that its space, {space}, "
                    "cannot hold: declare the space that the observations have"
                )
        for path in self._boxes:
            # Training takes it, but it may be a mistake.
            if self._first(path, self._outside(obs, path), obs, used) is not None:
                message = f"{name_of(path)} leaves its space, {self._entries[path]}"
                self._warn_once(path, "outside", message)

    def _outside(self, obs: Tree, path: KeyPath) -> Flags:
        low, high = bounds(self._entries[path])
        values = at(obs, path)
        return np.asarray((values < low) | (values > high))

    def _check_finite(self, obs: Tree, used: Flags) -> None:
        for path in self._floats:
            found = self._first(path, ~np.isfinite(at(obs, path)), obs, used)
            if found is None:
                continue
            fault = f"{name_of(path)} holds a number that is not finite, {found}"
            if self._standardized is None:
                self._warn_once(path, "finite", f"{fault}, which your policy must cope with")
            elif path in self._standardized:
                reading = "NaN is read as the mean, and infinity as 10 deviations from it"
                self._warn_once(path, "finite", f"{fault}: {reading}")
            else:
                raise ChunkError(
                    f"{fault}: give a finite one in its place, or set policy.normalize_obs = true, "
                    "which takes such numbers in any entry but an image with bounds"
                )

    def _first(self, path: KeyPath, wrong: Array, obs: Tree, used: Flags) -> Any:
        """Returns the first number of an entry that is `wrong` and that a policy uses, or None."""
        if not wrong.any():
            return None
        if path in self._set_masks:
            real_rows = at(obs, self._set_masks[path]) != 0
            used = used[..., None] & real_rows
        found = at(obs, path)[used][wrong[used]]
        return found[0] if len(found) else None

    def _warn_once(self, path: KeyPath, fault: str, message: str) -> None:
        if (path, fault) not in self._warned:
            self._warned.add((path, fault))
            self._warn(message)


def _spread(flags: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return flags[(..., *[None] * (like.ndim - flags.ndim))]


def _can_be_left(space: Any) -> bool:
    low, high = bounds(space)
    if space.dtype.kind in "iu":
        whole = np.iinfo(space.dtype)
        return bool(np.any(low > whole.min) or np.any(high < whole.max))
    return bool(np.isfinite(low).any() or np.isfinite(high).any())


def name_of(path: KeyPath) -> str:
    """Returns what messages call an entry of the observation."""
    return f'observation "{dotted(path)}"' if path else "the observation"
