"""What tables share as users make them: to give to a `Server`, or to use in their own process."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from pathlib import Path

import torch

from millpond_core.arrays import resolve_device
from millpond_core.chunk import Chunk
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.spec import Spec
from millpond_core.tree import Tree
from millpond_replay.store import Store


class Table(ABC):
    """The methods are for use without a server. They are thread-safe, and wait up to `timeout`
    seconds (None: for ever) for another thread to make room or to write.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._changed = threading.Condition()
        self._stalled = False  # no batch can leave before more steps come
        self._served = False
        self._folder: Path | None = None  # of the server that last had it

    @property
    def name(self) -> str:
        return self._store.name

    @property
    def device(self) -> torch.device:
        return self._store.device

    def __len__(self) -> int:
        """The steps held, whether or not they can be served yet."""
        return self._store.held

    def write(
        self,
        columns: Tree,
        *,
        writer: Hashable = None,
        version: int | None = None,
        state: Tree | None = None,
        timeout: float | None = 0.0,
    ) -> None:
        """Copies in a chunk, which continues the lanes of the last one with the same `writer`."""
        chunk, store = Chunk.of(columns, state, version), self._store

        def fits() -> bool:
            store.check(writer, chunk)
            return self._has_room(chunk)

        with self._own():
            if not self._changed.wait_for(fits, timeout):
                raise TimeoutError(
                    f'table "{self.name}" holds {store.held} of {store.settings.capacity} steps, '
                    "and is waiting for a sampler to take some"
                )
            store.insert(writer, chunk)
            self._stalled = False
            self._changed.notify_all()

    def end_writer(self, writer: Hashable = None) -> None:
        """Ends a writer's lanes: its open paths close, and its unfinished windows are ready."""
        with self._own():
            self._store.end_writer(writer)
            self._changed.notify_all()

    @abstractmethod
    def _has_room(self, chunk: Chunk) -> bool: ...

    def _target(self, device: str | torch.device | None) -> torch.device:
        return self.device if device is None else resolve_device(device)

    def _own(self) -> threading.Condition:
        if self._served:
            raise MillpondError(f'table "{self.name}" belongs to a running server: use a Client')
        return self._changed


def declared(name: str, fields: Tree | None, state: Tree | None, *needed: str) -> Spec | None:
    if fields is None:
        if state is not None:
            raise ConfigError(f'table "{name}" has a state_spec, and so needs a spec too')
        return None
    spec = Spec.declare(fields, state)
    required = [*needed, "terminated", "truncated"]
    if "value" in spec or "next_value" in spec:
        required += ["value", "next_value"]
    for field in required:
        if field not in spec:
            raise ConfigError(f'the spec of table "{name}" lacks the field "{field}"')
    return spec


def section_of(name: str) -> str:
    if not (isinstance(name, str) and name):
        raise ConfigError(f"a table's name must be a string that is not empty, not {name!r}")
    return f"tables.{name}"


def listed(names: str | Sequence[str] | None) -> Sequence[str] | None:
    return [names] if isinstance(names, str) else names
