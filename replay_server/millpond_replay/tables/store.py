"""What every table does: it takes chunks, serves batches, and saves and restores itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Mapping
from pathlib import Path
from typing import Any

from millpond_core.data.batch import FlatBatch
from millpond_core.data.chunk import Chunk
from millpond_core.data.compression import choose
from millpond_core.data.description import Description
from millpond_core.data.spec import Spec, refuse
from millpond_core.data.tree import KeyPath
from millpond_core.errors import ConfigError
from millpond_core.system.allocator import keep_large_blocks
from millpond_replay.tables import memory
from millpond_replay.tables.frames import Frame, Loader
from millpond_replay.tables.growth import Growth
from millpond_replay.tables.requests import Demand, Order, Request, Reservation, Shortage
from millpond_replay.tables.rows.backing import backing_for
from millpond_replay.tables.rows.base import Backing
from millpond_replay.tables.rows.host import HostBacking
from millpond_replay.tables.rows.next_field import dense_fields
from millpond_replay.tables.rows.stacking import Stacking
from millpond_replay.tables.settings import TableSettings


class Store(ABC):
    """The inside of a table. Nothing here waits or locks: a `Table` or a server does both.

    ```
    store.check(writer, chunk)
    if store.has_room(chunk, stalled):
        store.insert(writer, chunk)  # It must call `adopt` with the chunk's spec.

    store.check_request(request)
    if reservation := store.reserve(request):
        batch = store.gather(reservation, request)
        store.consume(reservation)  # or `release`, if nobody used the batch

    head, *frames = store.save(final)
    loader = empty_store.restore(head, final)
    ```

    A kind of table subclasses `QueueStore` or `DrawStore`, and defines the abstract methods.

    Attributes:
        spec: The fields of a step. It is None until it is declared or a first chunk is stored.
        packed: The compression ratio of each compressed field, or None before there is storage.
        stacks: The fields that were found to be stacks of frames, for `adopt`.
        inserted: The steps stored so far.
        folder: The folder of the last server that had this table.
        dataset_spaces: The spaces and the environment of a dataset that it has loaded.
    """

    def __init__(self, name: str, settings: TableSettings, spec: Spec | None = None) -> None:
        self.name = name
        self.settings = settings
        self.device = memory.device_for(name, settings.device)
        self.spec = spec
        self.packed: dict[KeyPath, float] | None = None
        self.stacks: dict[KeyPath, Stacking] = {}
        self.inserted = 0
        self.folder: Path | None = None
        self.dataset_spaces: dict[str, str] = {}
        self._growth: Growth | None = None
        keep_large_blocks()
        if spec:
            self._check_compress(spec)

    @property
    @abstractmethod
    def held(self) -> int:
        """The steps that it holds, whether or not they can be served yet."""

    @property
    def stored_bytes(self) -> int:
        """About what the fields of those steps take, as they are stored."""
        return self.held * self.spec.step_bytes if self.spec else 0

    def status(self) -> dict[str, Any]:
        """Returns its fields of the message `Status.Table`. Any thread may call this."""
        return {
            "kind": self.settings.kind,
            "device": str(self.device),
            "capacity": self.settings.capacity,
            "spec_fingerprint": self.spec.fingerprint if self.spec else "",
            "inserted_steps": self.inserted,
            "stored_bytes": self.stored_bytes,
            "fill_ratio": min(self.held / self.settings.capacity, 1.0),
        }

    def describe(self) -> Description:
        return Description(self.settings.model_dump(mode="json"), self.spec, self.dataset_spaces)

    # Writing

    def ensure_loaded(self) -> None:
        """Loads the table's dataset, if it has one and has had no steps.

        This comes just before the first use, and not in the constructor, since a server may restore
        the table from a snapshot instead.
        """
        return

    def clear(self) -> None:
        """Drops every step that is not in a reservation."""
        raise ConfigError(f'table "{self.name}" is of a kind that cannot be cleared')

    def check(self, writer: Hashable, chunk: Chunk) -> None:
        """Raises `ChunkError` for a chunk that could never be stored."""
        if self.spec:
            self.spec.check(chunk.spec, self.name)
        else:
            try:
                self._check_compress(chunk.spec)
            except ConfigError as error:
                refuse(f"tables.{self.name}.compress: {str(error).removesuffix('.')}")
        lanes = self.open_writers().get(writer)
        if lanes is not None and lanes.count != chunk.lanes:
            refuse(f"this writer has {lanes.count} lanes, but this chunk has {chunk.lanes}")
        if chunk.steps > self.settings.capacity:
            refuse(
                f'this chunk has {chunk.steps} steps, but table "{self.name}" '
                f"has a capacity of {self.settings.capacity}"
            )
        if self._growth:
            self._growth.check(self.stored_bytes)

    @abstractmethod
    def has_room(self, chunk: Chunk, stalled: bool) -> bool:
        """Says whether the chunk may come in now.

        `stalled` says that no batch can leave before more steps come.
        """

    def lack_of_room(self) -> str:
        """Says why `has_room` has said no."""
        return (
            f'table "{self.name}" holds {self.held} of {self.settings.capacity} steps, '
            "and is waiting for a sampler to take some"
        )

    @abstractmethod
    def insert(self, writer: Hashable, chunk: Chunk) -> None:
        """Stores a chunk that has passed `check`, and adds its steps to `inserted`."""

    def adopt(self, spec: Spec, ratio_of: Callable[[KeyPath], float]) -> None:
        """Takes a spec. A subclass makes storage for it, with the compression of `ratio_of`."""
        self.spec = spec
        self.packed = {}

    def open_writers(self) -> Mapping[Hashable, Any]:
        """Returns the lanes of each writer that has not been ended. Each has their `count`."""
        return {}

    def end_writer(self, writer: Hashable) -> None:
        """Ends a writer's lanes, so that whatever it sends next does not continue them."""
        return

    def allowance(self, lanes: int, wanted: int, demand: Demand, ahead: bool) -> int:
        """Returns the credit for a writer, from 0 to `wanted` steps of each of its lanes.

        `ahead` says that the writer's last chunk has not arrived yet.
        """
        return min(wanted, max(self.settings.capacity // lanes, 1))

    # Serving

    def check_request(self, request: Request) -> None:
        """Raises `ConfigError` for batches that could never be served."""
        if self.spec:
            self.spec.select(request.fields, self.name)

    @abstractmethod
    def reserve(self, request: Request) -> Reservation | None:
        """Sets a batch aside, or returns None if it cannot fill one now."""

    @abstractmethod
    def gather(self, reservation: Any, request: Request) -> FlatBatch:
        """Returns the batch of a reservation that has just been made. Its info needs a `mask`."""

    @abstractmethod
    def consume(self, reservation: Any) -> None:
        """Counts a batch as served."""

    @abstractmethod
    def release(self, reservation: Any) -> None:
        """Takes back a batch that nobody used."""

    @abstractmethod
    def shortage(self, request: Request) -> Shortage | None:
        """Says what the table is waiting for before it can fill such a batch."""

    # As one of several shards

    def stock(self, request: Request) -> dict[str, Any]:
        """Returns its fields of the message `SampleResponse.Stock`."""
        raise ConfigError(f'table "{self.name}" is of a kind that cannot be sharded')

    def reserve_part(self, request: Request, order: Order) -> Reservation | None:
        """Does what `reserve` does, for its part of a batch. An empty part has a size of 0."""
        raise NotImplementedError

    # Snapshots

    @abstractmethod
    def save(self, final: bool) -> Generator[Frame, None, None]:
        """Yields a head frame, and then any others, of the table as it is at the head.

        The table may be used between frames, unless this is the `final` snapshot of a server.
        """

    def prepare_to_restore(self) -> None:
        """Raises `ConfigError` if restoring a snapshot into the table would lose steps."""
        if self.inserted:
            raise ConfigError(f'table "{self.name}" is not empty: give it another folder')

    @abstractmethod
    def restore(self, head: Frame, final: bool) -> Loader:
        """Starts to fill this empty table, and returns what takes its other frames.

        The head's notes also have "settings", which are those that the table was saved with.
        """

    # For subclasses

    def _backing(self, spec: Spec, ratio_of: Callable[[KeyPath], float]) -> Backing:
        """Makes the memory for a spec. A table whose device is "auto" may move to the host."""
        self._check_compress(spec)
        settings = self.settings
        if settings.device == "auto":
            self.device = memory.device_that_fits(self.name, self.device, self._full_bytes(spec))
        backing = backing_for(self.device, lambda: choose(spec, settings.compress, ratio_of))
        self._growth = None
        if isinstance(backing, HostBacking) and backing.packed:
            self._growth = Growth(self.name, settings.capacity, dense_fields(spec), backing)
        return backing

    def _full_bytes(self, spec: Spec) -> int:
        """Returns what the full table would take with no compression."""
        return self.settings.capacity * sum(each.nbytes for each in dense_fields(spec).values())

    def _check_compress(self, spec: Spec) -> None:
        if self.settings.compress != "auto":
            spec.select(self.settings.compress, self.name)
