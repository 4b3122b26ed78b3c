"""A feed: one table, with the writers, leases and samplers that it has at the moment."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

from millpond_core.data.chunk import Chunk
from millpond_core.errors import ConfigError, refuse_config
from millpond_replay.flow.groups import Group
from millpond_replay.flow.promises import Promises
from millpond_replay.flow.sessions import (
    Clock,
    SamplerOpening,
    SamplerSession,
    Seat,
    SentBatch,
    WriterSession,
    on_failure,
)
from millpond_replay.settings import ServerSettings
from millpond_replay.tables.requests import Demand, Request, Reservation
from millpond_replay.tables.store import Store

_CONGESTED = (
    "the server is waiting for samplers to receive the batches that it has sent, which may take "
    "server.max_in_flight_bytes"
)

_INDEX_BYTES = 16  # Gathering takes this for each step of a batch, whichever fields it has.


class Feed(ABC):
    """Numbers each sampler's batches, and keeps them until they are acknowledged.

    A subclass decides when a batch is formed: `QueueFeed` for a table that serves each step once,
    and `DrawFeed` for one that draws with replacement.

    Attributes:
        groups: Its samplers. The group that was served longest ago is first.
        ran_out_of_time: Whether the last `serve` stopped early, to give writers their turn.
    """

    def __init__(self, store: Store, limits: ServerSettings, clock: Clock) -> None:
        self.store = store
        self.ran_out_of_time = False
        self.writers: list[WriterSession] = []
        self.leases = Promises()
        self.groups: list[Group] = []
        self.expired_leases = 0
        self.refused_chunks = 0
        self.writer_blocked_seconds = 0.0
        self.sampler_blocked_seconds = 0.0
        self.network_seconds = 0.0
        self._limits = limits
        self._clock = clock

    @property
    def samplers(self) -> list[SamplerSession]:
        """Any thread may read this."""
        return [member for group in self.groups.copy() for member in group.members]

    @property
    def promised(self) -> int:
        """The steps that writers hold credit for."""
        return self.leases.steps

    def status(self) -> dict[str, Any]:
        """Returns the fields of the message `Status.Table`. Any thread may call this."""
        samplers = self.samplers
        round_trips = [each.round_trip for each in samplers if each.round_trip < math.inf]
        return self.store.status() | {
            "credited_steps": self.promised,
            "expired_leases": self.expired_leases,
            "refused_chunks": self.refused_chunks,
            "samplers": len(samplers),
            "shared_memory_samplers": sum(each.opening.shares_memory for each in samplers),
            "writer_lanes": sum(writer.lanes or 1 for writer in self.writers.copy()),
            "round_trip_seconds": max(round_trips, default=0.0),
            "network_seconds": self.network_seconds,
            "writer_blocked_seconds": self.writer_blocked_seconds,
            "sampler_blocked_seconds": self.sampler_blocked_seconds,
        }

    # For writers

    def has_room(self, chunk: Chunk) -> bool:
        """Says whether the chunk may come in now."""
        return self.store.has_room(chunk, stalled=False)

    def demand(self) -> Demand:
        """Returns what the table needs to know to work out credit."""
        return Demand(self.leases.shapes, len(self.writers))

    def is_stale(self, version: int | None) -> bool:
        """Says whether the table would drop steps of this version."""
        return False

    # For the run

    def clear(self) -> None:
        """Empties the table."""
        self.store.clear()

    def stop_serving(self) -> bool:
        """Begins a stop. Says whether the calls can end without leaving any batch in doubt."""
        return True

    # What a sampler says

    def group_for(self, seat: Seat) -> Group:
        """Returns the group that the seat names, or a new one that is not yet in `groups`."""
        named = (each for each in self.groups if each.name and each.name == seat.group)
        return next(named, Group(seat))

    def check_limits(self, request: Request) -> None:
        """Raises `ConfigError` if such a batch is larger than the server's settings allow."""
        limits = self._limits
        limits.check("max_batch_size", request.size or 0, "batch", refuse_config)
        steps = (request.size or 0) * self.store.settings.length
        if steps and (spec := self.store.spec):
            size = steps * spec.bytes_of(spec.select(request.fields, self.store.name))
            limits.check("max_message_bytes", size, "batch", refuse_config)
        # A batch that is no larger than its table takes memory in proportion to that table.
        if steps > max(self.store.settings.capacity, limits.max_in_flight_bytes // _INDEX_BYTES):
            raise ConfigError(
                f"this batch would have {steps:,} steps, and gathering them takes "
                f"{steps * _INDEX_BYTES:,} bytes, but server.max_in_flight_bytes is "
                f"{limits.max_in_flight_bytes:,}: ask for smaller batches, or raise it"
            )

    def resume(self, opening: SamplerOpening) -> None:
        """Learns what a sampler has used of the batches of its earlier calls."""
        return

    def acknowledge(self, sampler: SamplerSession, number: int) -> None:
        """Counts the sampler's batches up to this one as served. It must have some left."""
        while sampler.sent and sampler.sent[0].number <= number:
            self.store.consume(sampler.sent.popleft().reservation)
        sampler.used = number
        sampler.wants_next = sampler.is_waiting = sampler.gives_up = False

    def rewind(self, sampler: SamplerSession) -> None:
        """Takes back the batches that the sampler has not acknowledged."""
        while sampler.sent:
            self._take_back(sampler.sent.pop())
        sampler.formed = sampler.used
        sampler.orders.clear()
        sampler.is_asked_to_rewind = False

    def detach(self, sampler: SamplerSession, error: Exception | None) -> None:
        """Ends a sampler's call."""
        self.rewind(sampler)
        for group in self.groups:
            group.members = [each for each in group.members if each is not sampler]
        self.groups = [group for group in self.groups if group.members]
        sampler.peer.end(error)

    # What the broker asks

    @abstractmethod
    def serve(self, finished: bool, is_full: bool) -> None:
        """Forms and sends the batches that are due. `is_full` says that a chunk waits for room."""

    def settle(self, now: float, finished: bool) -> None:
        """Answers the samplers that have been left waiting, once nothing more can be served."""
        for group in self.groups:
            for sampler in group.members:
                with on_failure(partial(self.detach, sampler)):
                    self._settle(group, sampler, now, finished)

    # For subclasses

    def _reserve(self, group: Group) -> Reservation | None:
        """Sets the group's next batch aside, if the table can fill it and the calls have room."""
        _, lacking, request = group.next_in_line()
        if self._is_congested(lacking):
            return None
        sampler = lacking[0]
        if not sampler.opening.in_parts:
            return self.store.reserve(request)
        return self.store.reserve_part(request, sampler.orders[0]) if sampler.orders else None

    def _send(self, group: Group, reservation: Reservation) -> None:
        """Gives each member that lacks the next batch its slice. A failure ends all their calls."""
        number, lacking, request = group.next_in_line()
        shares = [each.request.size or 1 for each in lacking]
        self.groups = [*(each for each in self.groups if each is not group), group]
        unsent = [reservation]

        def fail(error: Exception) -> None:
            for each in unsent:
                self.store.release(each)
            for member in group.members:
                self.detach(member, error)

        with on_failure(fail):
            slices = []
            if reservation.size:  # A shard's part may be empty.
                # The size, or the table's spec, may have been unknown when the samplers opened.
                if request.size is None and reservation.size > self.store.settings.capacity:
                    self.check_limits(replace(request, size=reservation.size))
                elif not group.has_been_checked:
                    self.check_limits(request)
                    group.has_been_checked = True
                slices = [self.store.gather(reservation, request)]
            if len(lacking) > 1:
                unsent[:], slices = reservation.split(shares), slices[0].split(shares)
            oldest_version = self._oldest_version(reservation)
            for member, batch in zip(lacking, slices, strict=False):
                member.peer.batch(number, batch, oldest_version)
                member.sent.append(
                    SentBatch(number, unsent.pop(0), reservation.size, self._clock())
                )
            for member in lacking:
                member.formed = number
                if member.orders:
                    member.orders.popleft()

    def _take_back(self, batch: SentBatch) -> None:
        self.store.release(batch.reservation)

    def _oldest_version(self, reservation: Reservation) -> int | None:
        """Returns the version by which a sampler can tell that the batch has gone stale."""
        return None

    def _is_congested(self, samplers: list[SamplerSession]) -> bool:
        return not all(each.peer.has_room(each.opening.prefetch) for each in samplers)

    @abstractmethod
    def _may_yet_fill(self, group: Group) -> bool:
        """Says whether the next batch of a group could still come, though the run has finished."""

    def _stock(self, sampler: SamplerSession, now: float) -> dict[str, Any]:
        return self.store.stock(sampler.request) | {"formed": sampler.formed}

    def _reason_for_waiting(self, group: Group) -> str:
        if self._is_congested(group.members):
            return _CONGESTED
        shortage = self.store.shortage(group.request)
        reason = shortage.reason if shortage else f'table "{self.store.name}" has yet to serve it'
        return f"{reason}; {len(self.writers)} writers are connected"

    def _settle(self, group: Group, sampler: SamplerSession, now: float, finished: bool) -> None:
        in_parts = sampler.opening.in_parts
        sampler.peer.report(
            self._stock(sampler, now) | {"finished": finished} if in_parts else None
        )
        if sampler.is_starving:
            is_over = finished and group.has_been_whole and not in_parts
            if is_over and not (group.is_whole and self._may_yet_fill(group)):
                self.detach(sampler, None)
            elif sampler.gives_up:
                sampler.peer.waiting(group.obstacle() or self._reason_for_waiting(group))
        if sampler.gives_up:
            sampler.is_waiting = sampler.gives_up = False
