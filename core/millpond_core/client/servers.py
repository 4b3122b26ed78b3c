"""What a client does differently for one server and for the shards of a run."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import grpc

from millpond_core.client import table_calls
from millpond_core.client.connection import Connection, Outage
from millpond_core.client.publisher import Publisher, SharedPublisher
from millpond_core.client.shards.agreement import check_shards_agree
from millpond_core.client.shards.shard_set import POLL_SECONDS, ShardSet
from millpond_core.client.stream import Relocate
from millpond_core.client.watcher import LoadWeights, Versions, versions_of, versions_of_one_call
from millpond_core.data.description import Description
from millpond_core.data.field_update import FieldUpdate
from millpond_core.errors import ServerUnavailableError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.access import ClientAccess
from millpond_core.system.run_info import RunInfo
from millpond_core.wire.messages import run_from_message


class OneServer(Connection):
    """A server that stands alone. Every call waits for it, for up to `reconnect_timeout`."""

    @property
    def connections(self) -> list[Connection]:
        return [self]

    def check(self) -> None:
        """Raises if there is no server to wait for any more. Here each stream finds that out."""

    def is_down(self, connection: Connection) -> bool:
        """Tells whether this is a shard that the client goes on without."""
        return False

    def note_lost(self, connection: Connection) -> None:
        """Learns that a stream's call has failed."""

    def reason_for_silence(self) -> str | None:
        """Returns a reason if no server answers at once."""
        return self.no_answer_reason if self.probe() is None else None

    def combined(self, statuses: Mapping[int, dict[str, Any]]) -> dict[str, Any]:
        """Returns as one the statuses that servers have sent, which are by shard."""
        self.remember(seeds_used=statuses[0]["reserved_seeds"])
        return statuses[0]

    def for_a_writer(self, timeout: float | None) -> tuple[Connection, Relocate | None]:
        """Returns a new writer's server, and how it may move to another."""
        return self, None

    def describe(self, table: str) -> Description:
        return self.retrying(partial(table_calls.describe, self, table))

    def update_fields(
        self, connection: Connection, table: str, update: FieldUpdate, timeout: float
    ) -> int:
        """Returns how many of the windows had gone. It raises `TimeoutError` after `timeout`."""
        deadline = time.monotonic() + timeout
        return self.retrying(partial(table_calls.update_fields, self, table, update, deadline))

    def new_publisher(self, name: str, after_version: int, resumes: bool) -> Publisher:
        return Publisher(self, name, after_version, resumes)

    def follow(self, name: str, load_weights: LoadWeights) -> Versions:
        return versions_of(self, name, load_weights)

    def run(self) -> RunInfo:
        return self.retrying(partial(_fetch_run, self))

    def wait_for_run(self, is_ready: Callable[[RunInfo], object]) -> RunInfo:
        """Returns the run once `is_ready` holds of it, or it has finished."""
        while self.direct:
            if (run := self.run()).finished or is_ready(run):
                return run
            self.direct.pause()
        outage = Outage()

        def watch() -> RunInfo:
            self.remind()
            call = self.stub.WatchRun(pb.WatchRunRequest(), metadata=self.metadata)
            try:
                for run in map(run_from_message, call):
                    self.end_outage(outage)
                    if run.finished or is_ready(run):
                        return run
            finally:
                call.cancel()
            raise ServerUnavailableError(f"the replay server at {self.address} ended a call")

        return self.retrying(watch, outage)


class Shards(ShardSet):
    """Has the methods of `OneServer`, and goes on while any shard is up."""

    part_of_a_run = ""

    def check(self) -> None:
        self.up()

    def reason_for_silence(self) -> str | None:
        answers = any(self.connections[number].probe() for number in self.up())
        return None if answers else "no shard answers"

    def for_a_writer(self, timeout: float | None) -> tuple[Connection, Relocate]:
        return self.place_writer(timeout), self.move_writer

    def describe(self, table: str) -> Description:
        found = list(self.each(partial(table_calls.describe, table=table)).values())
        check_shards_agree(table, found)
        return next((each for each in found if each.spec), found[0])

    def update_fields(
        self, connection: Connection, table: str, update: FieldUpdate, timeout: float
    ) -> int:
        """Counts the windows of a shard that is down as gone."""
        if not self.is_down(connection):
            try:
                deadline = time.monotonic() + timeout
                return table_calls.update_fields(connection, table, update, deadline)
            except grpc.RpcError as error:
                self.note_failure(self.connections.index(connection), error)
        return len(update.keys)

    def new_publisher(self, name: str, after_version: int, resumes: bool) -> SharedPublisher:
        newest = self.status(brief=True)["policy_versions"].get(name, 0)
        publishers = [Publisher(each, name, 0, False) for each in self.connections]
        return SharedPublisher(publishers, max(after_version, newest), self.status)

    def follow(self, name: str, load_weights: LoadWeights) -> Versions:
        version = 0
        while True:
            number = self.wait_for_one()[0]
            connection = self.connections[number]
            try:
                for newest in versions_of_one_call(connection, name, version, load_weights):
                    version = newest.version
                    yield newest
                return
            except grpc.RpcError as error:
                self.note_failure(number, error)

    def run(self) -> RunInfo:
        return max(self.each(_fetch_run).values(), key=lambda run: (run.finished, bool(run.spaces)))

    def wait_for_run(self, is_ready: Callable[[RunInfo], object]) -> RunInfo:
        pause = POLL_SECONDS
        while True:
            if ready := [r for r in self.each(_fetch_run).values() if r.finished or is_ready(r)]:
                return max(ready, key=lambda run: run.finished)
            time.sleep(pause)
            pause = min(pause + POLL_SECONDS, 1.0)


Servers: TypeAlias = OneServer | Shards


def connect(
    addresses: Sequence[str], access: ClientAccess, connect_timeout: float, reconnect_timeout: float
) -> Servers:
    if len(addresses) > 1:
        return Shards(addresses, access, connect_timeout, reconnect_timeout)
    return OneServer(addresses[0], access, connect_timeout, reconnect_timeout)


def _fetch_run(connection: Connection) -> RunInfo:
    call = connection.stub.WatchRun(pb.WatchRunRequest(), metadata=connection.metadata)
    try:
        return run_from_message(next(call))
    finally:
        call.cancel()
