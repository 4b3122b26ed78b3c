"""The client that Millpond's own actors and learners use to set up a run between them.

They start in any order, and meet through the server:

1. The leading learner calls `announce` with the settings for the actors.
2. Each actor gets those from `wait_for_settings`, makes its environment, and calls
   `report_environment`.
3. Each learner gets the spaces from `wait_for_environment`, and calls `publish_first`.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from millpond_core.client.actor_writer import ActorWriter
from millpond_core.client.batches.stream_sampler import StreamSampler
from millpond_core.client.client import Client
from millpond_core.client.direct import DirectLine
from millpond_core.errors import ConfigError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.run_info import Environment, RunInfo

_MOST_UNANSWERED = 16


class RunClient(Client):
    """A `Client`, with the calls that only a run's own services make."""

    def run(self) -> RunInfo:
        """Returns the run as the server has it now, without joining it."""
        return self._live_servers().run()

    @property
    def shards(self) -> int:
        """How many servers it joins."""
        return len(self._servers.connections)

    def go_direct(self, line: DirectLine) -> None:
        """Has the streams that it opens from now on go over this line to its one server."""
        self._servers.connections[0].direct = line

    def pause(self, seconds: float) -> None:
        """Leaves the run's other services a moment in which to get on."""
        if direct := self._servers.connections[0].direct:
            direct.pause()
        else:
            time.sleep(seconds)

    # For learners

    def check_has_every_shard(self) -> None:
        """Raises `ConfigError` if this client was given the address of one shard alone."""
        if self._servers.part_of_a_run:
            raise ConfigError(self._servers.part_of_a_run)

    def announce(
        self,
        settings: bytes,
        *,
        fingerprint: str = "",
        environment: Environment | None = None,
        seeds_used: int = 0,
    ) -> None:
        """Starts or resumes the run.

        Args:
            settings: What the actors need to know of the run.
            fingerprint: Names the run across restarts.
            environment: The environment that a resumed run has been trained on.
            seeds_used: How many seeds a resumed run has used.

        Raises:
            ConfigError: The server holds another run.
        """
        servers = self._live_servers()
        servers.reserve_seeds(0, at_least=seeds_used)
        servers.update_run(RunInfo(settings, fingerprint, environment=environment))

    def wait_for_environment(self) -> RunInfo | None:
        """Joins the run once an actor has reported its spaces. Returns None if it has finished."""
        return self._join(lambda run: run.spaces)

    def publish_first(self, weights: Mapping[str, Any], *, name: str, after_version: int) -> int:
        """Publishes a learner's first policy, under a version no lower than that of its checkpoint.

        If the server still has these very weights, they keep their version.

        Raises:
            PolicyTakenError: Another client publishes this name.
        """
        return self._publish(weights, name, after_version, resumes=True)

    def learner_sampler(self, table: str | Mapping[str, float], **options: Any) -> StreamSampler:
        """Opens a sampler, as `sample` does, which also has the status and the policy lag."""
        return cast(StreamSampler, self.sample(table, **options))

    def publish_ahead(self, weights: Mapping[str, Any], *, name: str) -> int:
        """Publishes without waiting for the answer, and returns the version that it should have."""
        return self._publish(weights, name, 0, resumes=False, most_unanswered=_MOST_UNANSWERED)

    def publish_last(self, weights: Mapping[str, Any], *, name: str, after_version: int) -> None:
        """Publishes a policy whose training is over. Actors then play it, and record nothing."""
        self._publish(weights, name, after_version, resumes=True, is_last=True)

    def wait_for_the_end(self) -> None:
        """Returns once the run has finished."""
        self._join(lambda run: False)

    def finish(self) -> None:
        """Finishes the run, once the server has the policies that were published ahead."""
        for publisher in list(self._publishers.values()):
            publisher.wait_for_answers()
        super().finish()

    def totals(self, retry: bool = True) -> dict[str, Any]:
        """Returns the status without the fleet and the recent rates, which cost the most.

        Unless `retry` is set, a server that is away raises `ServerUnavailableError` at once.
        """
        return self._live_servers().status(brief=True, retry=retry)

    # For actors

    def wait_for_settings(self) -> RunInfo | None:
        """Joins the run once its learner has announced it. Returns None if it has finished."""
        return self._join(lambda run: run.settings)

    def report_environment(self, spaces: bytes, environment: Environment | None = None) -> None:
        """Tells the run this actor's spaces, as JSON, and its environment.

        Raises:
            ConfigError: They are not those of the run's first actor.
        """
        self._live_servers().update_run(RunInfo(spaces=spaces, environment=environment))

    def reserve_seeds(self, count: int) -> int:
        """Returns the first of `count` episode numbers that no other actor gets."""
        return self._live_servers().reserve_seeds(count)

    def actor_writer(
        self,
        policy: str,
        tables: Sequence[str],
        *,
        lanes: int,
        chunk_length: int,
        env_failures: int,
        asks_early: bool = True,
    ) -> ActorWriter:
        """Opens a writer for the steps of one policy.

        Args:
            policy: The name of that policy.
            tables: Where its steps go.
            lanes: How many lanes it plays.
            chunk_length: The most steps of each lane in a chunk.
            env_failures: How often this actor's environment has failed, for the status.
            asks_early: As for `ActorWriter`.
        """
        opening = pb.WriteRequest.Open(tables=tables, policy=policy, env_failures=env_failures)
        kind = partial(ActorWriter, asks_early=asks_early)
        return self._open_writer(kind, opening, lanes, chunk_length, timeout=None)

    def _join(self, is_ready: Callable[[RunInfo], object]) -> RunInfo | None:
        """Waits until `is_ready` holds of the run, or it has finished."""
        run = self._live_servers().wait_for_run(is_ready)
        if run.finished:
            return None
        # From now on, a server that comes back with another run refuses this client.
        self._live_servers().update_run(RunInfo(fingerprint=run.fingerprint))
        return run
