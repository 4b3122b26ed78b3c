"""A table with its writers and samplers: what the broker asks of every kind."""

from abc import ABC, abstractmethod
from typing import Any

from millpond_core.chunk import Chunk
from millpond_replay.sessions import Lease, SamplerSession, WriterSession
from millpond_replay.store import Store


class Feed(ABC):
    def __init__(self, store: Store) -> None:
        self.store = store
        self.samplers: list[SamplerSession] = []
        self.writers: list[WriterSession] = []
        self.leases: list[Lease] = []
        self.expired_leases = self.refused_chunks = 0
        self.writer_blocked_seconds = self.sampler_blocked_seconds = 0.0

    @property
    def promised(self) -> int:
        return sum(lease.lanes * max(lease.length, 0) for lease in self.leases.copy())

    def attach(self, sampler: SamplerSession, last_taken: int) -> None:
        self.store.check_request(sampler.request)
        self.samplers.append(sampler)
        sampler.peer.opened(self.store.settings.kind == "window", last_taken)

    def detach(self, sampler: SamplerSession, error: Exception | None) -> None:
        if sampler in self.samplers:
            self.samplers.remove(sampler)
        self._release(sampler)
        sampler.gone = True
        sampler.peer.end(error)

    def figures(self) -> dict[str, Any]:
        """The fields of the table's status. Any thread may ask."""
        store = self.store
        return {
            "kind": store.settings.kind,
            "device": str(store.device),
            "capacity": store.settings.capacity,
            "spec_fingerprint": store.spec.fingerprint if store.spec else "",
            "inserted_steps": store.inserted,
            "fill_ratio": min(store.held / store.settings.capacity, 1.0),
            "credited_steps": self.promised,
            "expired_leases": self.expired_leases,
            "refused_chunks": self.refused_chunks,
            "samplers": len(self.samplers),
            "writer_blocked_seconds": self.writer_blocked_seconds,
            "sampler_blocked_seconds": self.sampler_blocked_seconds,
        }

    def is_stale(self, version: int) -> bool:
        """Whether steps of this policy version would be dropped."""
        return False

    @abstractmethod
    def has_room(self, chunk: Chunk) -> bool: ...

    @abstractmethod
    def allowance(self, lanes: int, wanted: int, ahead: bool) -> int:
        """Steps a lane to grant. `ahead` says that the writer's last chunk is not here yet."""

    @abstractmethod
    def serve(self, now: float, finished: bool) -> None:
        """Answers the samplers that wait, and sends batches ahead."""

    def _release(self, sampler: SamplerSession) -> None:
        """Takes back the batches that were sent ahead."""
        while sampler.held:
            self.store.release(sampler.held.pop()[1])
