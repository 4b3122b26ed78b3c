"""What a table serves."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import torch

from millpond_core.arrays import Array
from millpond_core.columns import Column, as_tensors, on_host
from millpond_core.compression import Choice, Packed, choose, pack, probe
from millpond_core.spec import Field, Spec
from millpond_core.tree import Path, Tree, map_tree, nest

T = TypeVar("T")


@dataclass(frozen=True)
class PathInfo:
    """What a path table adds to a batch. Each is [size], or [length, size / length]."""

    advantage: torch.Tensor
    returns: torch.Tensor
    mask: torch.Tensor
    """False on censored steps and on padding."""
    version: torch.Tensor
    """Of the policy that acted; -1 where the writer gave none."""
    first: torch.Tensor | None = None
    """Sequences only: true on each step that starts an episode."""
    state: Tree | None = None
    """Sequences only: the recurrent state from before each one's first observation."""


@dataclass(frozen=True)
class WindowInfo:
    """What a window table adds to a batch. Each tensor is [size], but for the mask."""

    mask: torch.Tensor
    """[size, window]: false on censored steps, and on the zeros after an episode's end."""
    key: torch.Tensor
    source: torch.Tensor
    """Its place in `sources`."""
    priority: torch.Tensor
    """0 for a window from an archive."""
    probability: torch.Tensor
    """Of one draw from its source; for an event, that of being a candidate."""
    weight: torch.Tensor
    sources: tuple[str, ...] = ("ring",)


class Batch(Mapping[str, Any]):
    """The user's fields as tensors, nested as they were written, and the table's under `info`.

    `info` is a `PathInfo` or a `WindowInfo`.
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


def real_steps(batch: Batch) -> torch.Tensor:
    """False on padding alone, where the mask is false on censored steps too."""
    real: torch.Tensor = batch.info.mask | batch.get("censored", False)
    # Padding has no version, which tells them apart where `censored` was not fetched.
    return real | (batch.info.version >= 0) if isinstance(batch.info, PathInfo) else real


@dataclass(frozen=True)
class FlatBatch:
    """A batch as it leaves a table and as it travels: three groups of columns by path."""

    columns: Mapping[Path, Column]
    state: Mapping[Path, Column]
    info: Mapping[Path, Array]
    sources: tuple[str, ...] = ()  # of windows

    def for_the_wire(self, compress: Choice) -> list[dict[Path, Array | Packed]]:
        """The three groups on the host. Large fields that a GPU held raw are compressed now."""
        groups = self._converted(on_host)
        lead = self.info["mask",].ndim
        fetched = {
            path: array
            for path, array in groups[0].items()
            if isinstance(self.columns[path], torch.Tensor) and not isinstance(array, Packed)
        }
        if fetched:
            spec = Spec({path: Field(a.dtype, a.shape[lead:]) for path, a in fetched.items()})
            for path in choose(spec, compress, lambda p: probe(fetched[p], spec.fields[p])):
                groups[0][path] = Packed(pack(fetched[path], spec.fields[path]), spec.fields[path])
        return groups

    def nested(self, device: torch.device, ahead: bool = False) -> Batch:
        """`ahead` copies it to a GPU beside the work that is under way there."""
        columns, state, info = map(nest, self._converted(lambda c: as_tensors(c, device, ahead)))
        # A newer server may add more than this client knows of.
        kind = WindowInfo if self.sources else PathInfo
        known = {each.name: info[each.name] for each in fields(kind) if each.name in info}
        if self.sources:
            return Batch(columns, WindowInfo(**known, sources=self.sources))
        return Batch(columns, PathInfo(**known, state=state if self.state else None))

    def _converted(
        self, convert: Callable[[dict[tuple[int, Path], Column]], Mapping[tuple[int, Path], T]]
    ) -> list[dict[Path, T]]:
        """All three groups in one call, and so in one copy between host and device."""
        groups = self.columns, self.state, self.info
        done = convert({(n, p): c for n, group in enumerate(groups) for p, c in group.items()})
        return [{path: done[n, path] for path in group} for n, group in enumerate(groups)]
