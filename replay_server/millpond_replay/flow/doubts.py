"""The batches of paths that were sent on a call which ended without saying what became of them."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from millpond_core.errors import ServerUnavailableError
from millpond_replay.flow.sessions import SamplerOpening, SentBatch
from millpond_replay.tables.queue_store import QueueStore

LOST = "sampler_lost"


class _Name(NamedTuple):
    sampler_id: str
    call: int
    number: int


class Doubts:
    """Keeps such batches in the store until their sampler is back, or its time is up.

    Args:
        store: Its `in_doubt` may have batches already, from an earlier server.
        grace_seconds: How long a sampler has to come back.
    """

    def __init__(self, store: QueueStore, grace_seconds: float) -> None:
        self._store = store
        self._grace_seconds = grace_seconds
        self._deadlines: dict[str, float] = {}

    def add(self, opening: SamplerOpening, batches: Iterable[SentBatch]) -> None:
        store = self._store
        for batch in batches:
            if batch.is_cleared:
                store.drop(batch.reservation, "cleared")
            else:
                name = json.dumps(_Name(opening.id, opening.call, batch.number))
                store.in_doubt[name] = batch.reservation
        # They take no room in the table, so this is what bounds their memory.
        while sum(each.size for each in store.in_doubt.values()) > 2 * store.settings.capacity:
            self._drop(next(iter(store.in_doubt)), LOST)

    def resolve(self, opening: SamplerOpening) -> None:
        """Counts as served what a sampler that is back has used, and gives the rest back."""
        store = self._store
        names = {key: _Name(*json.loads(key)) for key in store.in_doubt}
        own = {key: name for key, name in names.items() if name.sampler_id == opening.id}
        if any(name.call > opening.call for name in own.values()):
            raise ServerUnavailableError("this sampler has connected again")
        for key, name in own.items():
            was_used = name.number <= (opening.used_through or 0)
            (store.consume if was_used else store.release)(store.in_doubt.pop(key))
            self._deadlines.pop(key, None)

    def expire(self, now: float) -> None:
        for key in list(self._store.in_doubt):
            if now >= self._deadlines.setdefault(key, now + self._grace_seconds):
                self._drop(key, LOST)

    def clear(self) -> None:
        for key in list(self._store.in_doubt):
            self._drop(key, "cleared")

    def _drop(self, key: str, reason: str) -> None:
        self._store.drop(self._store.in_doubt.pop(key), reason)
        self._deadlines.pop(key, None)
