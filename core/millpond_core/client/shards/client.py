"""The client that `Client([a, b])` gives."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import grpc

from millpond_core.client import table_calls
from millpond_core.client.connection import Connection
from millpond_core.client.frameworks import Delivery
from millpond_core.client.publisher import Publisher, SharedPublisher
from millpond_core.client.run import RunClient, fetch_run
from millpond_core.client.sampler import Sampler
from millpond_core.client.shards.path_sampler import ShardedPathSampler
from millpond_core.client.shards.shard_set import POLL_SECONDS, ShardSet
from millpond_core.client.shards.window_sampler import ShardedWindowSampler
from millpond_core.client.stream import Relocate
from millpond_core.client.watcher import Versions, versions_of_one_call
from millpond_core.data.description import Description
from millpond_core.errors import ConfigError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.access import ClientAccess
from millpond_core.system.run_info import RunInfo

_SAME_ON_EVERY_SHARD = (
    *("kind", "window", "stride", "episode_ends", "history", "alpha", "beta", "scorer"),
    *("min_size", "samples_per_insert", "gamma", "lam", "returns", "max_lag"),
)


class ShardedClient(RunClient):
    """Replaces each part of a client that speaks to one server."""

    _servers: ShardSet

    def _connect(
        self, addresses: Sequence[str], access: ClientAccess, connect: float, reconnect: float
    ) -> ShardSet:
        return ShardSet(addresses, access, connect, reconnect)

    def _connection_for_a_writer(self) -> tuple[Connection, Relocate]:
        return self._servers.place_writer(), self._servers.move_writer

    def _describe(self, table: str) -> Description:
        found = list(self._servers.each(partial(table_calls.describe, table=table)).values())
        for key, value in found[0].settings.items():
            if key in _SAME_ON_EVERY_SHARD and any(each.settings[key] != value for each in found):
                raise ConfigError(
                    f"the shards differ in tables.{table}.{key}: give them one config"
                )
        specs = [each.spec for each in found if each.spec]
        if any(each != specs[0] for each in specs):
            raise ConfigError(f'table "{table}" has other fields on one shard than on another')
        return next((each for each in found if each.spec), found[0])

    def _new_sampler(
        self, opening: pb.SampleRequest.Open, delivery: Delivery, timeout: float | None
    ) -> Sampler:
        if opening.HasField("seat"):
            raise ConfigError(
                "shards cannot keep a group's samplers in step: leave group out, and have the "
                "ranks agree among themselves that each has a batch"
            )

        def read_settings() -> Mapping[str, Any]:
            return self._describe(opening.table).settings

        settings = read_settings()
        if settings["kind"] == "window":
            return ShardedWindowSampler(self._servers, opening, read_settings, delivery, timeout)
        limits_lag = settings.get("max_lag") is not None
        return ShardedPathSampler(self._servers, opening, limits_lag, delivery, timeout)

    def _new_publisher(self, name: str, after_version: int, resumes: bool) -> SharedPublisher:
        newest = self._servers.status(brief=True)["policy_versions"].get(name, 0)
        publishers = [Publisher(each, name, 0, False) for each in self._servers.connections]
        return SharedPublisher(publishers, max(after_version, newest), self._servers.status)

    def _follow(self, name: str) -> Versions:
        version = 0
        while True:
            number = self._servers.wait_for_one()[0]
            connection, load = self._servers.connections[number], self._framework.load_weights
            try:
                for newest in versions_of_one_call(connection, name, version, load):
                    version = newest.version
                    yield newest
                return
            except grpc.RpcError as error:
                self._servers.note_failure(number, error)

    def run(self) -> RunInfo:
        return max(self._runs(), key=lambda run: (run.finished, bool(run.spaces)))

    def _wait_for_run(self, is_ready: Callable[[RunInfo], object]) -> RunInfo:
        pause = POLL_SECONDS
        while True:
            if ready := [run for run in self._runs() if run.finished or is_ready(run)]:
                return max(ready, key=lambda run: run.finished)
            time.sleep(pause)
            pause = min(pause + POLL_SECONDS, 1.0)

    def _runs(self) -> Iterator[RunInfo]:
        return iter(self._servers.each(fetch_run).values())
