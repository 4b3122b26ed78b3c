"""Tables as users make them: to give to a `Server`, or to use in their own process."""

import threading
from collections.abc import Hashable, Sequence
from typing import Literal

import torch

from millpond_core.arrays import resolve_device
from millpond_core.batch import Batch
from millpond_core.chunk import Chunk
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.settings import MAIN
from millpond_core.spec import Spec
from millpond_core.tree import Tree
from millpond_replay.paths.store import PathStore, Request
from millpond_replay.settings import PathSettings


class PathTable:
    """An on-policy table: it computes advantages along each lane and serves each step once.

    `spec` and `state_spec` are nested mappings of `Field`; without them the first chunk decides.
    The other arguments are the keys of a config's [tables.NAME] section.

    The methods are for use without a server. They are thread-safe, and wait up to `timeout`
    seconds (None: for ever) for another thread to make room or to write.
    """

    def __init__(
        self,
        name: str,
        capacity: int = 100_000,
        *,
        gamma: float = 0.99,
        lam: float = 0.95,
        returns: Literal["gae", "monte_carlo"] = "gae",
        whole_episodes: bool = False,
        normalize: bool = False,
        max_lag: int | None = None,
        policy: str = MAIN,
        lease_seconds: float = 10.0,
        device: str | torch.device = "auto",
        spec: Tree | None = None,
        state_spec: Tree | None = None,
    ) -> None:
        if not (isinstance(name, str) and name):
            raise ConfigError(f"a table's name must be a string that is not empty, not {name!r}")
        values = {
            "capacity": capacity,
            "gamma": gamma,
            "lam": lam,
            "returns": returns,
            "whole_episodes": whole_episodes,
            "normalize": normalize,
            "max_lag": max_lag,
            "policy": policy,
            "lease_seconds": lease_seconds,
            "device": str(device),
        }
        settings = PathSettings.parse(values, f"tables.{name}")
        self._store = PathStore(name, settings, _declared(name, spec, state_spec))
        self._changed = threading.Condition()
        self._stalled = False
        self._served = False

    @property
    def name(self) -> str:
        return self._store.name

    @property
    def device(self) -> torch.device:
        return self._store.device

    def __len__(self) -> int:
        """The steps held, whether or not their paths are closed."""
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
            return store.has_room(chunk, self._stalled)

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
        """Closes a writer's open paths by bootstrap, or drops them if they have no values."""
        with self._own():
            self._store.end_writer(writer)
            self._changed.notify_all()

    def set_version(self, version: int) -> None:
        """Says which policy version is the newest, for `max_lag`."""
        with self._own():
            self._store.advance(version)
            self._changed.notify_all()

    def sample(
        self,
        size: int | None = None,
        *,
        length: int | None = None,
        fields: str | Sequence[str] | None = None,
        device: str | torch.device | None = None,
        timeout: float | None = 0.0,
    ) -> Batch:
        """Takes one batch, as `Client.sample` would; by default it stays on the table's device."""
        request = Request(size, length, [fields] if isinstance(fields, str) else fields)
        store = self._store
        target = store.device if device is None else resolve_device(device)

        def reserve() -> Batch | None:
            store.check_request(request)
            if (reservation := store.reserve(request)) is None:
                if not self._stalled:
                    self._stalled = True
                    self._changed.notify_all()
                return None
            try:
                batch = store.gather(reservation, request).nested(target)
            except BaseException:
                store.release(reservation)
                raise
            store.consume(reservation)
            return batch

        with self._own():
            if (batch := self._changed.wait_for(reserve, timeout)) is None:
                raise TimeoutError(store.waiting_for(request))
            self._stalled = False
            self._changed.notify_all()
            return batch

    def _own(self) -> threading.Condition:
        if self._served:
            raise MillpondError(f'table "{self.name}" belongs to a running server: use a Client')
        return self._changed


def _declared(name: str, fields: Tree | None, state: Tree | None) -> Spec | None:
    if fields is None:
        if state is not None:
            raise ConfigError(f'table "{name}" has a state_spec, and so needs a spec too')
        return None
    spec = Spec.declare(fields, state)
    required = ["reward", "terminated", "truncated"]
    if "value" in spec or "next_value" in spec:
        required += ["value", "next_value"]
    for field in required:
        if field not in spec:
            raise ConfigError(f'the spec of table "{name}" lacks the field "{field}"')
    return spec
