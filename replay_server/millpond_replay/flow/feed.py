"""A feed: one table, with the writers, leases and samplers that it has at the moment."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from millpond_core.errors import ConfigError, refuse_config, suggest
from millpond_replay.flow.promises import Promises
from millpond_replay.flow.sessions import SamplerSession, SentBatch, WriterSession
from millpond_replay.settings import ServerSettings
from millpond_replay.tables.store import Demand, Request, Store

CONGESTED = (
    "the server is waiting for samplers to receive the batches that it has sent, which may take "
    "server.max_in_flight_bytes"
)

_INDEX_BYTES = 16  # Gathering takes this for each step of a batch, whichever fields it has.


class Feed(ABC):
    """There is a subclass for each mode of a Sample call, and any kind of table has one of them.

    Attributes:
        ran_out_of_time: Whether the last `serve` stopped early, to give writers their turn.
    """

    def __init__(self, store: Store, limits: ServerSettings) -> None:
        self.store = store
        self.ran_out_of_time = False
        self._limits = limits
        self.writers: list[WriterSession] = []
        self.leases = Promises()
        self.samplers: list[SamplerSession] = []  # The one that was served longest ago is first.
        self.expired_leases = 0
        self.refused_chunks = 0
        self.writer_blocked_seconds = 0.0
        self.sampler_blocked_seconds = 0.0
        self.network_seconds = 0.0

    @property
    def promised(self) -> int:
        """The steps that writers hold credit for."""
        return self.leases.steps

    @property
    def stalled(self) -> bool:
        """Whether no batch can leave before more steps come."""
        return False

    def status(self) -> dict[str, Any]:
        """Returns the fields of the message `Status.Table`. Any thread may call this."""
        samplers = self.samplers.copy()
        return self.store.status() | {
            "credited_steps": self.promised,
            "expired_leases": self.expired_leases,
            "refused_chunks": self.refused_chunks,
            "samplers": len(self.samplers),
            "shared_memory_samplers": sum(each.opening.shares_memory for each in samplers),
            "writer_lanes": sum(writer.lanes or 1 for writer in self.writers.copy()),
            "round_trip_seconds": max((s.opening.round_trip for s in samplers), default=0.0),
            "network_seconds": self.network_seconds,
            "writer_blocked_seconds": self.writer_blocked_seconds,
            "sampler_blocked_seconds": self.sampler_blocked_seconds,
        }

    def demand(self) -> Demand:
        """Returns what the table needs to know to work out credit."""
        return Demand(self.leases.shapes, len(self.writers))

    def note_version(self, policy: str, version: int) -> None:
        """Learns a policy's newest version."""
        self.store.note_version(policy, version)

    def note_restored(self) -> None:
        """Learns that the table and the policies have just come from a snapshot."""
        return

    def clear(self) -> None:
        """Empties the table."""
        self.store.clear()

    def check_limits(self, request: Request) -> None:
        """Raises `ConfigError` if such a batch is larger than the server's settings allow."""
        limits = self._limits
        limits.check("max_batch_size", request.size or 0, "batch", refuse_config)
        limits.check("max_message_bytes", self.store.batch_bytes(request), "batch", refuse_config)
        steps = self.store.batch_steps(request)
        # A batch that is no larger than its table takes memory in proportion to that table.
        if steps > max(self.store.settings.capacity, limits.max_in_flight_bytes // _INDEX_BYTES):
            raise ConfigError(
                f"this batch would have {steps:,} steps, and gathering them takes "
                f"{steps * _INDEX_BYTES:,} bytes, but server.max_in_flight_bytes is "
                f"{limits.max_in_flight_bytes:,}: ask for smaller batches, or raise it"
            )

    @abstractmethod
    def serve(self, now: float, finished: bool) -> None:
        """Answers the samplers that wait, and sends batches ahead."""

    @abstractmethod
    def use(self, sampler: SamplerSession) -> None:
        """Counts the sampler's oldest batch as served, which it has used without asking."""

    def detach(self, sampler: SamplerSession, error: Exception | None) -> None:
        """Ends a sampler's call, and takes back the batches that it did not use."""
        if sampler in self.samplers:
            self.samplers.remove(sampler)
        while sampler.granted:  # It may have used these, so they must not be served again.
            self._consume_oldest(sampler)
        self._take_back(sampler)
        sampler.peer.end(error)

    def _consume_oldest(self, sampler: SamplerSession) -> SentBatch:
        batch = sampler.prefetched.popleft()
        sampler.granted = max(sampler.granted - 1, 0)
        self.store.consume(batch.reservation)
        opening = sampler.opening
        asks_for_each = self.store.settings.serves_once and not opening.runs_ahead
        self.network_seconds += opening.round_trip / (1 if asks_for_each else opening.prefetch)
        return batch

    def _grant(self, sampler: SamplerSession) -> None:
        """Makes its `next_batch` the sampler's, which answers any take."""
        assert sampler.next_batch
        sampler.peer.granted(sampler.next_batch.id)
        sampler.granted += 1
        if sampler.take:
            sampler.take = None
            sampler.peer.again()

    def _send_batch(self, sampler: SamplerSession) -> bool:
        """Sends a batch if the table can fill one and the call has room. Says whether it did."""
        if sampler.congested or (reservation := self.store.reserve(sampler.request)) is None:
            return False
        sampler.last_batch += 1
        # It is noted first, so that `detach` gives it back if gathering or sending fails.
        sampler.prefetched.append(SentBatch(sampler.last_batch, reservation))
        self._check_size(sampler, reservation.size)
        batch = self.store.gather(reservation, sampler.request)
        sampler.peer.batch(sampler.last_batch, batch, self.store.settings.compress)
        self._note_congestion()
        return True

    def _check_size(self, sampler: SamplerSession, size: int) -> None:
        """Checks a batch against the limits, if its size was unknown when the sampler opened."""
        if sampler.request.size is None:
            if size > self.store.settings.capacity:  # Only padding can make it so large.
                self.check_limits(replace(sampler.request, size=size))
        elif not sampler.has_had_a_batch:
            self.check_limits(sampler.request)  # The table may have had no spec then.
        sampler.has_had_a_batch = True

    def _note_congestion(self) -> None:
        """Sets each sampler's `congested`.

        The event loop may make room at any moment. Decisions read this flag and not `has_room`, so
        that they agree with one another.
        """
        for sampler in self.samplers:
            prefetch = sampler.opening.prefetch
            sampler.congested = sampler.can_prefetch and not sampler.peer.has_room(prefetch)

    def _take_back(self, sampler: SamplerSession) -> None:
        while sampler.next_batch:
            self.store.release(sampler.prefetched.pop().reservation)

    def _move_to_back(self, sampler: SamplerSession) -> None:
        self.samplers.remove(sampler)
        self.samplers.append(sampler)


class Feeds(dict[str, Feed]):
    """A server's feeds by their tables' names. An unknown name raises `ConfigError`."""

    def __missing__(self, name: str) -> Feed:
        raise ConfigError(f'this server has no table "{name}"{suggest(name, self)}')
