"""What a table serves: a `FlatBatch` inside Millpond, and a `Batch` to its user."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from millpond_core.data.arrays import Array, widened
from millpond_core.data.compression import Packed
from millpond_core.data.placed import picked
from millpond_core.data.tree import KeyPath, Tree, map_tree, nest

if TYPE_CHECKING:
    from torch import Tensor

Column: TypeAlias = "Array | Packed | Tensor"
"""One field of many steps, in any form that a table holds it in: raw, compressed or on a GPU."""


@dataclass(frozen=True)
class PathInfo:
    """What a path table adds to a batch.

    Each tensor is [size], or in a batch of sequences [length, size / length].

    Attributes:
        advantage: The GAE advantage of each step.
        returns: The value target of each step.
        mask: False on censored steps and on padding.
        version: The version of the policy that acted, or -1 where the writer gave none.
        first: For sequences, true on each step that starts an episode.
        state: For sequences, the recurrent state from before each one, [size / length, ...].
    """

    advantage: Tensor
    returns: Tensor
    mask: Tensor
    version: Tensor
    first: Tensor | None = None
    state: Tree | None = None


@dataclass(frozen=True)
class WindowInfo:
    """What a window table adds to a batch. Each tensor is [size], unless it says otherwise.

    Attributes:
        mask: [size, history + window], false on censored steps and on padding.
        key: Names each window, for `update_priorities` and `update_fields`.
        source: Where each window came from, as an index into `sources`.
        priority: The window's priority when it was drawn, or 0 if it came from an archive.
        probability: The chance of one draw from its source picking this window. For an event, it
            is the chance of being a candidate.
        weight: The importance weight, scaled so that the largest in the batch is 1.
        sources: The names of the table's sources.
        version: Like the mask: the version of the policy that acted, or -1 where there is none.
        first: Like the mask: true on each step that starts an episode, or that comes after a gap.
        state: With `stride = "chunk"`, the writer's recurrent state, [size, ...]. It is from before
            the window's own first step, and so from after any history.
        table: In a batch from several tables, where each window came from, as an index into
            `tables`.
        tables: The names of those tables.
    """

    mask: Tensor
    key: Tensor
    source: Tensor
    priority: Tensor
    probability: Tensor
    weight: Tensor
    sources: tuple[str, ...] = ("ring",)
    version: Tensor | None = None
    first: Tensor | None = None
    state: Tree | None = None
    table: Tensor | None = None
    tables: tuple[str, ...] = ()


class Batch(Mapping[str, Any]):
    """A mapping of field names to tensors, nested as the fields were written.

    A client with `framework="numpy"` gets NumPy arrays wherever this speaks of tensors.

    Args:
        columns: The fields.
        info: What the table adds to them.

    Attributes:
        info: A `PathInfo` from a path table, or a `WindowInfo` from a window table.
    """

    def __init__(self, columns: Mapping[str, Tree], info: Any) -> None:
        self._columns = columns
        self.info = info

    def __getitem__(self, name: str) -> Any:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"Batch({map_tree(lambda leaf: list(leaf.shape), self._columns)})"


def real_steps(batch: Batch) -> Tensor:
    """Returns a mask that is false on padding alone. `info.mask` is false on censored steps too."""
    real: Tensor = batch.info.mask | batch.get("censored", False)
    # Padding has no version, which tells it from censored steps where `censored` was not fetched.
    return real | (batch.info.version >= 0) if isinstance(batch.info, PathInfo) else real


def mean_lag(newest: int, versions: Array) -> float:
    """Returns how many versions old some steps are, on average over those that have a version."""
    lags = np.maximum(newest - versions[versions >= 0], 0)
    return float(lags.mean()) if len(lags) else 0.0


def split_bounds(count: int, shares: Sequence[int]) -> list[int]:
    """Returns where parts begin and end among `count` rows, if their sizes go by `shares`."""
    return [count * end // sum(shares) for end in accumulate(shares, initial=0)]


@dataclass(frozen=True)
class FlatBatch:
    """A batch as it leaves a table and as it travels: three groups of columns by key path.

    Attributes:
        columns: The user's fields.
        state: The recurrent state, if the batch has any.
        info: The tensors of a `WindowInfo` if there are `sources`, or those of a `PathInfo`.
            Another kind of table gives a `mask`, and whatever else it likes.
        sources: The names of a window table's sources.
        tables: The names of the tables, in a batch from several.
    """

    columns: Mapping[KeyPath, Any]
    state: Mapping[KeyPath, Any]
    info: Mapping[KeyPath, Any]
    sources: tuple[str, ...] = ()
    tables: tuple[str, ...] = ()

    def converted(self, convert: Callable[[dict[Any, Column]], Mapping[Any, Any]]) -> FlatBatch:
        """Converts all three groups in one call, which makes one copy between host and device."""
        groups = list(enumerate((self.columns, self.state, self.info)))
        done = convert({(n, path): column for n, group in groups for path, column in group.items()})
        columns, state, info = ({path: done[n, path] for path in group} for n, group in groups)
        return FlatBatch(columns, state, info, self.sources, self.tables)

    @property
    def is_plain(self) -> bool:
        """Whether all its columns are NumPy arrays, and none is compressed or on a GPU."""
        every = (*self.columns.values(), *self.state.values(), *self.info.values())
        return set(map(type, every)) == {np.ndarray}

    def mapped(self, convert: Callable[[Any], Any]) -> FlatBatch:
        """Converts each column by itself."""
        columns = dict(zip(self.columns, map(convert, self.columns.values()), strict=True))
        state = dict(zip(self.state, map(convert, self.state.values()), strict=True))
        info = dict(zip(self.info, map(convert, self.info.values()), strict=True))
        return FlatBatch(columns, state, info, self.sources, self.tables)

    def split(self, shares: Sequence[int]) -> list[FlatBatch]:
        """Cuts a batch into parts whose sizes are in proportion to `shares`."""
        mask = self.info["mask",]
        axis = self._axis
        bounds = split_bounds(mask.shape[axis], shares)

        def part(rows: Any) -> FlatBatch:
            def cut(column: Any, axis: int = axis) -> Any:
                if isinstance(column, Packed):
                    return column._replace(blocks=cut(column.blocks))
                if isinstance(rows, slice):
                    return column[(slice(None),) * axis + (rows,)]
                return picked(column, rows)

            columns, info = map_tree(cut, self.columns), map_tree(cut, self.info)
            state = {path: cut(each, axis=0) for path, each in self.state.items()}
            return replace(self, columns=columns, state=state, info=info)

        if len(self.sources) > 1:  # The windows are sorted by source, and each part needs a mix.
            order = np.random.default_rng().permutation(bounds[-1])
            return [part(order[start:end]) for start, end in pairwise(bounds)]
        return [part(slice(*each)) for each in pairwise(bounds)]

    @classmethod
    def joined(cls, parts: Sequence[FlatBatch]) -> FlatBatch:
        """Undoes `split`, for plain arrays."""
        first = parts[0]

        def join(group: str, axis: int) -> Any:
            groups = (getattr(part, group) for part in parts)
            return map_tree(lambda *arrays: np.concatenate(arrays, axis), *groups)

        columns, info = join("columns", first._axis), join("info", first._axis)
        return replace(first, columns=columns, state=join("state", 0), info=info)

    @property
    def _axis(self) -> int:
        """The axis that counts its steps, windows or sequences. Sequences are time-major."""
        return 0 if self.sources else int(self.info["mask",].ndim) - 1

    def as_numpy(self) -> Batch:
        """Returns a batch of plain arrays as a user of NumPy sees it, with float32 for bfloat16."""
        return self.mapped(widened).nested()

    def nested(self) -> Batch:
        """Returns the batch as its user sees it."""
        columns, info = nest(self.columns), nest(self.info)
        state = nest(self.state) if self.state else None
        if self.sources:
            return Batch(
                columns, WindowInfo(**info, state=state, sources=self.sources, tables=self.tables)
            )
        if "advantage" in info and info.keys() <= PathInfo.__dataclass_fields__.keys():
            return Batch(columns, PathInfo(**info, state=state))
        return Batch(columns, SimpleNamespace(**info))  # It comes from a table of another kind.
