"""The acting loop: join a run, then take credit, step and write until it finishes."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from prometheus_client import CollectorRegistry, Counter, Gauge

from millpond_actor.driver import Driver, calling
from millpond_actor.environments import open_vector
from millpond_actor.pulse import Pulse
from millpond_actor.rollout import Rollout
from millpond_actor.settings import Assignment
from millpond_actor.vectors.base import Vector
from millpond_actor.vectors.seeds import Numbering
from millpond_core.arrays import resolve_device
from millpond_core.client.client import Client
from millpond_core.client.writer import Writer
from millpond_core.errors import ChunkError, EnvError, MillpondError, RunFinishedError
from millpond_core.policies.base import Policy, make_policy
from millpond_core.proto import replay_pb2 as pb

log = logging.getLogger("millpond")


def first_seed(run_seed: int) -> int:
    """Far from those of runs with neighbouring seeds, and well below those of evaluation."""
    return int(np.random.SeedSequence(run_seed).generate_state(1)[0]) % 2**30


def run_actor(
    client: Client,
    lanes: int | None,
    changes: Mapping[str, Any],
    metrics: CollectorRegistry,
    pulse: Pulse | None = None,
) -> None:
    """`changes` are to the run's [actor] section."""
    log.info("waiting for a learner to publish the run's settings")
    if run := client._connection.wait_for_run(lambda run: run.settings):
        job = Assignment.from_json(run.settings).changed(lanes, changes)
        client._connection.update_run(pb.Run(fingerprint=run.fingerprint))
        _Actor(client, job, metrics, pulse or Pulse()).run()
    log.info("the run has finished")


class _Actor:
    def __init__(
        self, client: Client, job: Assignment, registry: CollectorRegistry, pulse: Pulse
    ) -> None:
        self._client, self._job, self._pulse = client, job, pulse
        pulse.configure(job.actor.max_failures, job.actor.hang_seconds)

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"millpond_actor_{name}", meaning, registry=registry)

        self._steps = counter("steps", "Steps taken.")
        self._episodes = counter("episodes", "Episodes ended.")
        self._blocked = counter("blocked_seconds", "Time spent waiting for credit.")
        self._failures = counter("env_failures", "Times that the environment has failed.")
        self._failures.inc(pulse.failures)
        self._version = Gauge("millpond_actor_policy_version", "That acts.", registry=registry)

    def run(self) -> None:
        while error := self._live():
            self._failures.inc()
            for note in getattr(error, "__notes__", ()):
                log.warning("%s", note)
            self._pulse.fail(str(error))

    def _live(self) -> MillpondError | None:
        """Makes a vector, and steps it to the run's end or to its failure, which it returns.

        Each has a writer of its own, so that its lanes are never joined to those of the last.
        """
        job, client = self._job, self._client
        with ExitStack() as stack:
            try:
                vector = calling(self._pulse, open_vector, job.env, job.actor)
                stack.callback(self._close, vector)
                policy, rollout = self._prepare(vector)
                client._env_failures = self._pulse.failures
                stack.enter_context(suppress(RunFinishedError))
                writer = client.writer(
                    job.tables, lanes=vector.lanes, chunk_length=job.actor.chunk_length
                )
                self._act(stack.enter_context(writer), policy, rollout)
            except RunFinishedError:
                raise
            except (EnvError, ChunkError) as error:
                return error
        return None

    def _prepare(self, vector: Vector) -> tuple[Policy, Rollout]:
        job, connection = self._job, self._client._connection

        def reserve(count: int) -> int:
            with self._pulse.paused():
                return connection.reserve_seeds(count)

        environment = pb.Environment(**vector.identity._asdict(), lanes=vector.lanes)
        spaces = vector.spaces.to_json().encode()
        connection.update_run(pb.Run(spaces=spaces, environment=environment))
        vector.numbering = Numbering(first_seed(job.seed), reserve)
        torch.manual_seed(seed := int(vector.numbering.take(1)[1][0]))
        device = resolve_device(job.actor.device)
        policy = make_policy(job.policy, vector.spaces).to(device).eval()
        rollout = Rollout(Driver(vector, policy, device, pulse=self._pulse))
        log.info("stepping %d lanes of %s, seeded from %d", vector.lanes, job.env.id, seed)
        return policy, rollout

    def _act(self, writer: Writer, policy: Policy, rollout: Rollout) -> None:
        loaded = 0
        while True:
            asked = time.monotonic()
            if (newest := writer.next_policy()) is None:
                return
            self._blocked.inc(time.monotonic() - asked)
            if newest.version != loaded:
                try:
                    policy.load_state_dict(newest.weights)
                except RuntimeError as error:
                    fault = f"the run's weights do not fit this policy: {error}"
                    raise MillpondError(fault) from None
                loaded = newest.version
                self._version.set(loaded)
            columns, state = rollout.collect(writer.credit)
            writer.write(columns, state=state)
            self._pulse.made_a_chunk()
            self._steps.inc(columns["reward"].size - int(np.sum(columns.get("skip", 0))))
            self._episodes.inc(int(np.sum(columns["terminated"] | columns["truncated"])))

    def _close(self, vector: Vector) -> None:
        with suppress(EnvError):  # one that has failed may well fail here too
            calling(self._pulse, vector.close)
