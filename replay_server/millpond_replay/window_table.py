"""The window table, as users make it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from millpond_core.batch import Batch
from millpond_core.priorities import checked_update
from millpond_core.tree import Tree
from millpond_replay.scorers.base import Scorer, make_scorer
from millpond_replay.settings import WindowSettings
from millpond_replay.store import Request
from millpond_replay.table import Table, declared, listed, section_of
from millpond_replay.windows.store import WindowStore


class WindowTable(Table):
    """An off-policy table: a ring of steps, served as windows of `window` steps of one episode.

    `scorer` is a `Scorer`, a registered name, or the keys of a [tables.NAME.scorer] section. The
    other arguments are as for `PathTable`.
    """

    _store: WindowStore

    def __init__(
        self,
        name: str,
        capacity: int = 1_000_000,
        *,
        window: int = 1,
        alpha: float = 0.0,
        beta: float = 0.4,
        min_size: int = 1,
        samples_per_insert: float | None = None,
        tolerance: float | None = None,
        scorer: Scorer | str | Mapping[str, Any] | None = None,
        shares: Mapping[str, float] | None = None,
        keep_prob: float = 0.02,
        archive_capacity: int = 100_000,
        archive_fields: Sequence[str] | None = None,
        seed: int | None = None,
        lease_seconds: float = 10.0,
        device: str | torch.device = "auto",
        compress: str | Sequence[str] | None = "auto",
        spec: Tree | None = None,
        state_spec: Tree | None = None,
    ) -> None:
        made = scorer if isinstance(scorer, Scorer) else None
        values = {
            "capacity": capacity,
            "window": window,
            "alpha": alpha,
            "beta": beta,
            "min_size": min_size,
            "samples_per_insert": samples_per_insert,
            "tolerance": tolerance,
            "scorer": None if made else scorer,
            "shares": shares,
            "keep_prob": keep_prob,
            "archive_capacity": archive_capacity,
            "archive_fields": listed(archive_fields),
            "seed": seed,
            "lease_seconds": lease_seconds,
            "device": str(device),
            "compress": compress,
        }
        settings = WindowSettings.parse(values, section_of(name))
        if settings.scorer:
            made = make_scorer(settings.scorer)
        super().__init__(WindowStore(name, settings, declared(name, spec, state_spec), made))

    def sample(
        self,
        size: int,
        *,
        fields: str | Sequence[str] | None = None,
        shares: Mapping[str, float] | None = None,
        beta: float | None = None,
        device: str | torch.device | None = None,
        timeout: float | None = 0.0,
    ) -> Batch:
        """Draws one batch, as `Client.sample` would; by default it stays on the table's device."""
        request, store = Request(size, None, listed(fields), shares, beta), self._store
        target = self._target(device)
        with self._own():
            store.check_request(request)
            self._changed.notify_all()  # the tolerance may have grown
            if not self._changed.wait_for(lambda: store.can_draw(request), timeout):
                raise TimeoutError(store.waiting_for(request))
            batch, counts = store.draw(request)
            store.consume(counts)
            self._changed.notify_all()
        return batch.nested(target)

    def update_priorities(self, keys: Any, priorities: Any) -> int:
        """Returns how many of the keys were of windows that have left the ring."""
        update = checked_update(keys, priorities)
        with self._own():
            before = self._store.stale_updates
            self._store.update(*update)
            self._changed.notify_all()
            return self._store.stale_updates - before

    def top_priorities(self, count: int, *, fields: str | Sequence[str] | None = None) -> Batch:
        """The ring's windows of highest priority, highest first. Nothing is counted or changed."""
        with self._own():
            return self._store.top(Request(count, None, listed(fields))).nested(self.device)

    def _has_room(self, chunk: object) -> bool:
        return self._store.has_room()
