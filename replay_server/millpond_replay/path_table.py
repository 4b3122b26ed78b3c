"""The path table, as users make it."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch

from millpond_core.batch import Batch
from millpond_core.chunk import Chunk
from millpond_core.settings import MAIN
from millpond_core.tree import Tree
from millpond_replay.paths.store import PathStore
from millpond_replay.settings import PathSettings
from millpond_replay.store import Request
from millpond_replay.table import Table, declared, listed, section_of


class PathTable(Table):
    """An on-policy table: it computes advantages along each lane and serves each step once.

    `spec` and `state_spec` are nested mappings of `Field`; without them the first chunk decides.
    The other arguments are the keys of a config's [tables.NAME] section.
    """

    _store: PathStore

    def __init__(
        self,
        name: str,
        capacity: int = 100_000,
        *,
        gamma: float = 0.99,
        lam: float | Mapping[str, float] = 0.95,
        returns: Literal["gae", "monte_carlo"] = "gae",
        whole_episodes: bool = False,
        normalize: bool = False,
        max_lag: int | None = None,
        policy: str = MAIN,
        lease_seconds: float = 10.0,
        device: str | torch.device = "auto",
        compress: str | Sequence[str] | None = "auto",
        spec: Tree | None = None,
        state_spec: Tree | None = None,
    ) -> None:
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
            "compress": compress,
        }
        settings = PathSettings.parse(values, section_of(name))
        super().__init__(PathStore(name, settings, declared(name, spec, state_spec, "reward")))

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
        request = Request(size, length, listed(fields))
        store = self._store
        target = self._target(device)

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

    def _has_room(self, chunk: Chunk) -> bool:
        return self._store.has_room(chunk, self._stalled)
