"""Copies steps into the columns of a chunk, each field in the dtype that it first had."""

from typing import Any

import numpy as np
import torch

from millpond_core.data.arrays import Array, to_numpy
from millpond_core.data.tree import KeyPath, Tree, dotted, flatten, nest
from millpond_core.errors import ConfigError, MillpondError


class Recorder:
    """Call `start`, then `add` for each step, then `columns`, and so on for each chunk.

    A field stays where it was made: the column of a GPU's tensor is a tensor there, and any other
    is an array.
    """

    def __init__(self) -> None:
        # A simulator may give whole rewards on one step and fractions on the next.
        self._dtypes: dict[KeyPath, np.dtype[Any]] = {("reward",): np.dtype(np.float64)}
        self.start(0)

    def start(self, length: int) -> None:
        self._length = length
        self._columns: dict[KeyPath, Any] = {}
        self._rows_on_gpu: dict[KeyPath, tuple[torch.Tensor, ...]] = {}
        self._count = 0

    def add(self, step: Tree) -> None:
        """Copies one step's [B, ...] fields.

        Raises:
            ConfigError: A value does not fit its field's dtype.
            MillpondError: The step has other fields than the one before.
        """
        row = flatten(step)
        columns = self._columns
        if self._count and row.keys() != columns.keys():
            odd = dotted(min(row.keys() ^ columns.keys()))
            raise MillpondError(f'field "{odd}" is there on some steps and not on others')
        for path, leaf in row.items():
            if not self._count and getattr(leaf, "is_cuda", False):
                columns[path] = leaf.new_empty(self._length, *leaf.shape)
                self._rows_on_gpu[path] = columns[path].unbind()
            if path in self._rows_on_gpu:
                continue
            array = to_numpy(leaf)
            if not self._count:
                dtype = self._dtypes.setdefault(path, array.dtype)
                columns[path] = np.empty((self._length, *array.shape), dtype)
            column = columns[path]
            if array.dtype != column.dtype and column.dtype.kind != "f":
                _check_exact(path, array, column.dtype)
            column[self._count] = array
        if on_gpu := self._rows_on_gpu:
            targets = [rows[self._count] for rows in on_gpu.values()]
            torch._foreach_copy_(targets, [row[path] for path in on_gpu])
        self._count += 1

    def columns(self) -> Tree:
        """Returns the steps that were added, nested, as [T, B, ...] columns."""
        if self._count < self._length:
            return nest({path: column[: self._count] for path, column in self._columns.items()})
        return nest(self._columns)


def _check_exact(path: KeyPath, array: Array, dtype: np.dtype[Any]) -> None:
    with np.errstate(invalid="ignore"):
        changed = array.astype(dtype) != array
    if changed.any():
        raise ConfigError(
            f'field "{dotted(path)}" was {dtype} on its first step, and is now '
            f"{array[changed][0]}, which that cannot hold: "
            f"give it as {array.dtype} from the first step on"
        )
