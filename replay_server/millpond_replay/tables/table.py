"""A table as its user holds it: to give to a `Server`, or to use in the user's own process."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Any, TypeVar

import torch

from millpond_core.data.chunk import Chunk
from millpond_core.data.continuity import Continuity
from millpond_core.data.pending_steps import OneLane, PendingSteps, as_chunk
from millpond_core.data.spec import refuse
from millpond_core.data.tree import Tree
from millpond_core.errors import ChunkError, ConfigError, MillpondError
from millpond_core.system.interrupts import InterruptibleCondition, Uninterrupted
from millpond_core.system.settings import DEFAULT_CHUNK_LENGTH
from millpond_core.tensors.convert import resolve_device
from millpond_replay.tables.draw_store import check_priorities_are_wanted
from millpond_replay.tables.store import Store

T = TypeVar("T")


class Table:
    """Puts a lock around a `Store`, so that threads can share it without a server.

    A write that is refused or interrupted leaves a gap, across which no path or window runs. So
    does one that times out, unless that writer's next call has the same steps.

    While a server has the table, its methods raise `MillpondError`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._changed = InterruptibleCondition()
        self._mutex = self._changed.lock
        self._stalled = False  # Whether a sampler found that no batch can leave as things are.
        self._lent = False
        self._continuity: defaultdict[Hashable, Continuity] = defaultdict(Continuity)  # By writer.
        # By writer: the steps that `append` is gathering, and the thread that last added one.
        self._appended: dict[Hashable, PendingSteps] = {}
        self._appended_by: dict[Hashable, int] = {}

    @property
    def name(self) -> str:
        """The name that clients know the table by."""
        return self._store.name

    @property
    def device(self) -> torch.device:
        """The device that holds the steps."""
        return self._store.device

    def __len__(self) -> int:
        """Returns the steps held, whether or not they can be served yet."""
        with self._mutex:
            self._store.ensure_loaded()
        return self._store.held

    def describe(self) -> dict[str, Any]:
        """Returns the table's settings and spec, as `Client.describe` does."""
        with self._lock():
            return self._store.describe().for_users()

    def clear(self) -> None:
        """Empties the table. Its spec stays, and its writers go on."""
        with self._lock():
            self._store_what_fits(list(self._appended))
            self._store.clear()
            self._changed.notify_all()

    def write(
        self,
        columns: Tree,
        *,
        writer: Hashable = None,
        version: int | None = None,
        state: Tree | None = None,
        priority: Any = None,
        timeout: float | None = 0.0,
    ) -> None:
        """Copies a chunk into the table.

        Args:
            columns: A mapping, nested or not, of field names to [T, B, ...] arrays or tensors: T
                steps of B lanes.
            writer: Any key for this set of lanes. The chunk continues the last one with that key.
            version: The version of the policy that acted.
            state: The recurrent state from before the chunk's first step, [B, ...], nested or not.
            priority: For a window table, the first priority of the window that starts at each
                step, [T, B]. By default it is the table's highest so far.
            timeout: How many seconds to wait for another thread to make room. None waits for ever.

        Raises:
            ChunkError: The chunk does not fit the table. Nothing of it was stored.
            TimeoutError: The table had no room in time. Nothing was stored.
        """
        with self._continuity[writer]:
            chunk = Chunk.of(columns, state, version, priority)
            with self._lock():
                self._cut_if_steps_are_missing(writer, chunk, timeout)
                self._store_appended(writer, timeout)
                self._insert(writer, chunk, timeout)

    def append(
        self,
        step: Tree,
        *,
        writer: Hashable = None,
        version: int | None = None,
        state: Tree | None = None,
        priority: Any = None,
        chunk_length: int = DEFAULT_CHUNK_LENGTH,
        timeout: float | None = 0.0,
    ) -> None:
        """Copies one step of every lane into the table.

        A window table stores it at once, if its limiter allows. Otherwise, and in a path table or
        with `stride="chunk"`, steps are gathered into a chunk as in `Writer.append`. They are
        stored early if this thread needs a batch.

        Args:
            step: A mapping, nested or not, of field names to [B, ...] arrays or tensors.
            writer: As for `write`.
            version: As for `write`.
            state: The recurrent state from before this step, [B, ...].
            priority: As for `write`, but [B].
            chunk_length: The steps of each lane that are gathered into one chunk.
            timeout: As for `write`.

        Raises:
            ChunkError: The step does not fit the table. The steps before it are kept.
            TimeoutError: The table had no room in time. The call can be made again.
        """
        if not (isinstance(chunk_length, int | Integral) and chunk_length > 0):
            raise ConfigError(
                f"chunk_length must be a whole number from 1 up, not {chunk_length!r}"
            )
        with self._continuity[writer]:
            row = as_chunk(step, state, version, priority)
            with self._lock():
                self._cut_if_steps_are_missing(writer, row, timeout)
                self._append(writer, row, chunk_length, timeout)

    def add(
        self,
        step: Tree,
        *,
        state: Tree | None = None,
        priority: float | None = None,
        **options: Any,
    ) -> None:
        """Does what `append` does for a single environment, whose values have no axis of lanes.

        Args:
            step: A mapping, nested or not, of field names to arrays, tensors or plain numbers.
            state: The recurrent state from before this step.
            priority: The first priority of the window that starts at this step.
            **options: The other keywords of `append`.
        """
        self.append(OneLane(step), state=state, priority=priority, **options)

    def end_writer(self, writer: Hashable = None) -> None:
        """Ends a set of lanes: its open paths close, and its unfinished windows become ready.

        Args:
            writer: The key that its chunks were written with.

        Raises:
            TimeoutError: The table has no room for the steps that `append` has gathered.
        """
        with self._lock():
            self._end_lanes(writer, timeout=0.0)
            self._continuity.pop(writer, None)

    def _device_or_own(self, device: str | torch.device | None) -> torch.device:
        return self.device if device is None else resolve_device(device)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Locks the store and holds Ctrl-C back. A wait inside the block suspends both."""
        if self._lent:
            raise MillpondError(f'table "{self.name}" belongs to a running server: use a Client')
        if not self._store.inserted:
            with self._mutex:
                self._store.ensure_loaded()
        with Uninterrupted(), self._mutex:
            yield

    # The caller of each of the following holds the lock.

    def _cut_if_steps_are_missing(
        self, writer: Hashable, steps: Chunk, timeout: float | None
    ) -> None:
        if self._continuity[writer].has_gap_before(steps):
            self._end_lanes(writer, timeout)
            self._continuity[writer].note_cut()

    def _end_lanes(self, writer: Hashable, timeout: float | None) -> None:
        self._store_appended(writer, timeout)
        self._store.end_writer(writer)
        self._changed.notify_all()

    def _append(
        self, writer: Hashable, row: Chunk, chunk_length: int, timeout: float | None
    ) -> None:
        """Stores a step, or gathers it with others."""
        settings = self._store.settings
        self._check(writer, row)
        if not settings.depends_on_chunk_bounds:
            if writer in self._appended:
                self._store_what_fits([writer])
                self._check(writer, row)  # Those steps may have given the table its spec.
            if not self._appended.get(writer) and self._store.has_room(row, self._stalled):
                self._store_now(writer, row)
                return
        if earlier := self._appended.get(writer):
            earlier.spec.check(row.spec, self.name)
            if earlier.lanes != row.lanes:
                refuse(f"this writer has {earlier.lanes} lanes, but this step has {row.lanes}")
            if earlier.version != row.version:
                self._store_appended(writer, timeout)
        steps = self._appended.setdefault(writer, PendingSteps())
        self._appended_by[writer] = threading.get_ident()
        steps.add(row)
        if len(steps) >= min(chunk_length, settings.capacity // row.lanes):
            try:
                self._store_appended(writer, timeout)
            except (ChunkError, TimeoutError):
                steps.drop_last()
                raise

    def _check(self, writer: Hashable, chunk: Chunk) -> None:
        check_priorities_are_wanted(chunk, [self._store])
        self._store.check(writer, chunk)

    def _insert(self, writer: Hashable, chunk: Chunk, timeout: float | None) -> None:
        store = self._store

        def fits() -> bool:
            self._check(writer, chunk)
            return store.has_room(chunk, self._stalled)

        if not self._changed.wait_for(fits, timeout):
            raise TimeoutError(store.lack_of_room())
        self._store_now(writer, chunk)

    def _store_now(self, writer: Hashable, chunk: Chunk) -> None:
        self._store.insert(writer, chunk)
        self._stalled = False
        self._changed.notify_all()

    def _store_appended(self, writer: Hashable, timeout: float | None) -> None:
        # They are taken out first, since waiting for room lets other threads have the lock.
        if steps := self._appended.pop(writer, None):
            try:
                self._insert(writer, steps.chunk(), timeout)
            except BaseException:
                self._appended[writer] = steps
                raise
        self._appended_by.pop(writer, None)

    def _store_what_fits(self, writers: Iterable[Hashable]) -> None:
        for writer in writers:
            with suppress(TimeoutError):
                self._store_appended(writer, timeout=0.0)

    def _wait_for_batch(self, reserve: Callable[[], T | None], timeout: float | None) -> T | None:
        """Waits for a reservation. The steps that this thread has appended may be what it needs."""
        if reservation := reserve():
            return reservation
        thread = threading.get_ident()
        self._store_what_fits([key for key, by in self._appended_by.items() if by == thread])
        return self._changed.wait_for(reserve, timeout)


@contextmanager
def lend(table: Table) -> Iterator[Store]:
    """Gives a server the table's store, and meanwhile keeps the table's own methods off it."""
    if table._lent:
        raise ConfigError(f'table "{table.name}" belongs to another running server')
    with table._mutex:
        table._store_what_fits(list(table._appended))
    table._lent = True
    try:
        yield table._store
    finally:
        table._lent = False
