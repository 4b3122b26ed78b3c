"""Copies the observations of an environment in Python to its vector's arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.tree import KeyPath, dotted, flatten
from millpond_core.errors import MillpondError
from millpond_core.policies.spaces.entries import Space, fits, from_env, is_plain, without


class ObservationWriter:
    """Writes observations of `space`, without the entries that `drop_obs` names.

    Attributes:
        space: The space of what is written.
        arrays: Where it goes: a [lanes, ...] array for each entry. Its lane sets these.
    """

    def __init__(self, space: Space, drop_obs: Sequence[str]) -> None:
        self.space = without(space, drop_obs)
        self.arrays: dict[KeyPath, Array] = {}
        self._converts = bool(drop_obs) or not is_plain(self.space)

    def write(self, obs: Any, row: int) -> None:
        """Checks an observation against its space, and copies it to a row of the arrays."""
        leaves = flatten(from_env(self.space, obs) if self._converts else obs)
        if leaves.keys() != self.arrays.keys():
            found = sorted(map(dotted, leaves))
            wanted = sorted(map(dotted, self.arrays))
            raise MillpondError(f"its observation has the entries {found}, but its space {wanted}")
        for path, array in self.arrays.items():
            leaf = np.asarray(leaves[path])
            if leaf.shape != array.shape[1:] or not fits(leaf, array.dtype):
                entry = f' "{dotted(path)}"' if path else ""
                raise MillpondError(
                    f"its observation{entry} is {leaf.dtype}{list(leaf.shape)}, "
                    f"but its space has {array.dtype}{list(array.shape[1:])}"
                )
            array[row] = leaf
