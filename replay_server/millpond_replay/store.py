"""What the stores of all kinds of table share. Nothing here waits or locks: its owner does both."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from millpond_core.arrays import resolve_device
from millpond_core.chunk import Chunk
from millpond_core.compression import choose
from millpond_core.errors import ConfigError
from millpond_core.spec import Spec, refuse
from millpond_core.tree import Path
from millpond_replay.rows.backing import backing_for
from millpond_replay.rows.base import Backing
from millpond_replay.settings import TableSettings


@dataclass(frozen=True)
class Request:
    """The batches that a sampler wants."""

    size: int | None
    length: int | None = None
    fields: Sequence[str] | None = None
    shares: Mapping[str, float] | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        for name, count in (("size", self.size), ("length", self.length)):
            if count is not None and not (isinstance(count, Integral) and count > 0):
                raise ConfigError(f"{name} must be a whole number from 1 up, not {count!r}")


class Store(ABC):
    def __init__(self, name: str, settings: TableSettings, spec: Spec | None) -> None:
        self.name, self.settings, self.spec = name, settings, spec
        self.device = resolve_device(settings.device)
        self.inserted = 0
        self.packed: dict[Path, float] | None = None
        """Of its size that each compressed field is expected to take. None before a first chunk."""
        if spec:
            self._backing(spec, lambda _: 0.0)

    @property
    @abstractmethod
    def held(self) -> int: ...

    def check(self, writer: Hashable, chunk: Chunk) -> None:
        """Refuses a chunk that could never be stored."""
        if self.spec:
            self.spec.check(chunk.spec, self.name)
        elif self.settings.compress != "auto":
            try:
                chunk.spec.select(self.settings.compress, self.name)
            except ConfigError as error:
                refuse(f"tables.{self.name}.compress: {str(error).removesuffix('.')}")
        if (lanes := self._lanes_of(writer)) not in (None, chunk.lanes):
            refuse(f"this writer has {lanes} lanes, but this chunk has {chunk.lanes}")
        if chunk.steps > self.settings.capacity:
            refuse(
                f'this chunk has {chunk.steps} steps, but table "{self.name}" '
                f"has a capacity of {self.settings.capacity}"
            )

    def holds_back(self, chunk: Chunk) -> bool:
        """Whether the chunk would overwrite steps that a snapshot has yet to copy."""
        return False

    @abstractmethod
    def adopt(self, spec: Spec, share: Callable[[Path], float]) -> None:
        """Makes its storage, for fields that compress to these shares of their size."""

    @abstractmethod
    def open_writers(self) -> list[Hashable]:
        """Those whose lanes have not been ended."""

    @abstractmethod
    def insert(self, writer: Hashable, chunk: Chunk) -> None:
        """The chunk has passed `check`."""

    @abstractmethod
    def end_writer(self, writer: Hashable) -> None:
        """Whatever this writer sends next does not continue its lanes."""

    @abstractmethod
    def check_request(self, request: Request) -> None: ...

    @abstractmethod
    def release(self, held: Any, /) -> None:
        """Takes back a batch that was sent ahead and never used."""

    def _backing(self, spec: Spec, share: Callable[[Path], float]) -> Backing:
        if (choice := self.settings.compress) != "auto":
            spec.select(choice, self.name)
        return backing_for(self.device, lambda: choose(spec, choice, share))

    @abstractmethod
    def _lanes_of(self, writer: Hashable) -> int | None: ...
