"""The connections to all the shards, and which of them are up."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import grpc

from millpond_core.client.connection import CALL_SECONDS, Connection
from millpond_core.client.shards.status import added_up
from millpond_core.errors import ConfigError, MillpondError, ServerUnavailableError
from millpond_core.system.access import ClientAccess
from millpond_core.system.run_info import RunInfo
from millpond_core.system.shard import Shard

T = TypeVar("T")
log = logging.getLogger("millpond")

POLL_SECONDS = 0.05
MOVE_SECONDS = 3.0
"""A writer waits this long for its own shard, before it moves to another."""

_STRAGGLER_SECONDS = 10.0  # A new client waits this long for the last shards, once one is up.
_PROBE_EVERY_SECONDS = 0.25
_QUICK_ANSWER_SECONDS = 0.5


class ShardSet:
    """Does for several servers what a `Connection` does for one. It goes on while any is up.

    A shard is down from a call that fails until a thread of its own has reached it again.

    Attributes:
        connections: The connection to each shard, by its number. Their streams retry for ever.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        access: ClientAccess,
        connect_timeout: float,
        reconnect_timeout: float,
    ) -> None:
        self.connections = [Connection(each, access, None, math.inf) for each in addresses]
        self._reconnect_timeout = reconnect_timeout
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._down: dict[int, str] = {}  # Each has the reason.
        self._fault: MillpondError | None = None
        self._all_down_since = time.monotonic()
        for number in range(len(addresses)):
            self.note_down(number, "it has not answered yet")
        try:
            self._wait_for_shards(connect_timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._closed.set()
        for connection in self.connections:
            connection.close()

    # Which shards are up

    def up(self) -> list[int]:
        """Returns the shards that are up. Raises once none has been for `reconnect_timeout`."""
        if self._closed.is_set():
            raise MillpondError("this client is closed")
        if self._fault:
            raise self._fault
        with self._lock:
            up = [number for number in range(len(self.connections)) if number not in self._down]
            if not up and time.monotonic() > self._all_down_since + self._reconnect_timeout:
                raise ServerUnavailableError(
                    f"gave up after {self._reconnect_timeout:g} s (--reconnect-timeout) with no "
                    f"shard: {self._down[0]}"
                )
        return up

    def wait_for_one(self) -> list[int]:
        while not (up := self.up()):
            time.sleep(POLL_SECONDS)
        return up

    def is_down(self, connection: Connection) -> bool:
        return self.connections.index(connection) in self._down

    def note_lost(self, connection: Connection) -> None:
        reason = f"lost the replay server at {connection.address}"
        self.note_down(self.connections.index(connection), reason)

    def note_down(self, number: int, reason: str) -> None:
        with self._lock:
            is_news = number not in self._down
            self._down[number] = reason
            if is_news and len(self._down) == len(self.connections):
                self._all_down_since = time.monotonic()
        if is_news:
            name = "millpond-shard"
            threading.Thread(target=self._reach, args=[number], name=name, daemon=True).start()

    def note_failure(self, number: int, error: grpc.RpcError) -> None:
        """Takes a shard to be down, or raises the error if it was a refusal."""
        failure = self.connections[number].translate(error)
        if not isinstance(failure, ServerUnavailableError):
            raise failure from None
        self.note_down(number, str(failure))

    # Calls

    def try_each(self, call: Callable[[Connection], T]) -> dict[int, T]:
        """Makes a call once on each shard that is up, and returns the answers by shard."""
        answers = {}
        for number in self.up():
            try:
                answers[number] = call(self.connections[number])
            except grpc.RpcError as error:
                self.note_failure(number, error)
        return answers

    def each(self, call: Callable[[Connection], T]) -> dict[int, T]:
        """Does what `try_each` does, until at least one shard has answered."""
        while not (answers := self.try_each(call)):
            time.sleep(POLL_SECONDS)
        return answers

    def on_every(self, call: Callable[[Connection], T]) -> list[T]:
        """Makes a call whose result would be wrong without one of the shards, and waits for all."""
        deadline = time.monotonic() + self._reconnect_timeout
        while True:
            if not self._down and len(answers := self.try_each(call)) == len(self.connections):
                return list(answers.values())
            if time.monotonic() > deadline and (down := dict(self._down)):
                number = min(down)
                raise ServerUnavailableError(f"this call needs shard {number}: {down[number]}")
            self.up()  # This raises if the client has been closed.
            time.sleep(POLL_SECONDS)

    def first(self, call: Callable[[Connection], T]) -> T:
        """Makes a call on the first shard that answers."""
        while True:
            number = self.wait_for_one()[0]
            try:
                return call(self.connections[number])
            except grpc.RpcError as error:
                self.note_failure(number, error)

    def status(self, brief: bool = False, retry: bool = True) -> dict[str, Any]:
        """Returns the sum of the shards that are up. `shards` says which those are."""
        ask_each = self.each if retry else self.try_each
        statuses = ask_each(lambda each: each.totals(brief, with_episodes=True))
        if not statuses:
            raise ServerUnavailableError("no shard answers")
        return self.combined(statuses)

    def combined(self, statuses: Mapping[int, dict[str, Any]]) -> dict[str, Any]:
        """Returns the sum of these shards' statuses, which have their last episodes."""
        for number, status in statuses.items():
            self.connections[number].remember(seeds_used=status["reserved_seeds"])
        is_up = {str(each.address): n in statuses for n, each in enumerate(self.connections)}
        return added_up(list(statuses.values())) | {"shards": is_up}

    def update_run(self, change: RunInfo) -> None:
        for connection in self.connections:
            connection.remember(change)
        self.each(Connection.remind)

    def reserve_seeds(self, count: int, at_least: int = 0) -> int:
        for connection in self.connections:
            connection.remember(seeds_used=at_least)
        if count == 0:
            self.each(Connection.remind)
            return at_least
        return self.first(lambda connection: connection.reserve_seeds_once(count))

    # Writers

    def place_writer(self, timeout: float | None) -> Connection:
        """Chooses a new writer's shard.

        Writers that start together would all see the same shard as the emptiest. So they go round
        by ticket, unless that shard has clearly more writers than another.

        Raises:
            TimeoutError: No shard has answered within `timeout`.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        # With a timeout, a shard that is slow to answer counts as down until it does.
        seconds = CALL_SECONDS if timeout is None else _QUICK_ANSWER_SECONDS
        while not (statuses := self.try_each(lambda each: each.totals(timeout=seconds))):
            if time.monotonic() > deadline:
                raise TimeoutError(f"no shard answered within {timeout:g} s")
            time.sleep(POLL_SECONDS)
        writers = {number: status["actors"] for number, status in statuses.items()}
        ticket = 0
        with suppress(grpc.RpcError):
            ticket = self.connections[min(writers)].take_ticket(seconds)
        choices = [n for n, count in writers.items() if count <= min(writers.values()) + 1]
        return self.connections[choices[ticket % len(choices)]]

    def move_writer(self, lost: Connection, seconds: float) -> Connection | None:
        """Returns another shard for a writer that has been without its own for this long."""
        self.note_lost(lost)
        if not self.up() or seconds < MOVE_SECONDS:
            return None
        other = self.place_writer(None)
        return None if other is lost else other

    # Helpers

    def _wait_for_shards(self, seconds: float) -> None:
        deadline = time.monotonic() + max(seconds, 1.0)
        while self._down and time.monotonic() < deadline:
            if self._fault:
                raise self._fault
            if len(self._down) < len(self.connections):
                deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
            time.sleep(POLL_SECONDS / 5)
        down = dict(self._down)
        if len(down) == len(self.connections):
            raise ServerUnavailableError(f"no shard answered within {seconds:g} s: {down[0]}")
        for number, reason in down.items():
            log.warning("going on without shard %d for now: %s", number, reason)

    def _reach(self, number: int) -> None:
        """Runs on a thread until the shard is up, and knows of the run."""
        connection = self.connections[number]
        expected = str(Shard(number, len(self.connections)))
        while not self._closed.is_set():
            try:
                if (found := connection.totals()["shard"] or str(Shard())) != expected:
                    raise ConfigError(
                        f"the server at {connection.address} is shard {found}, but its place among "
                        f"the addresses makes it {expected}: start each with --shard I/N, and list "
                        "them all in that order"
                    )
                connection.remind()
            except grpc.RpcError as error:
                failure = connection.translate(error)
                if not isinstance(failure, ServerUnavailableError):
                    self._fault = failure
                    return
                with self._lock:
                    self._down[number] = str(failure)
                connection.replace_old_channel(error)
                self._closed.wait(_PROBE_EVERY_SECONDS)
            except (MillpondError, ValueError) as fault:  # gRPC's is for a channel that has closed.
                self._fault = fault if isinstance(fault, MillpondError) else None
                return
            else:
                with self._lock:
                    del self._down[number]
                return
