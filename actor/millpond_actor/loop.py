"""The acting loop: join a run, then take credit, step and write until it finishes."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from prometheus_client import CollectorRegistry, Counter, Gauge

from millpond_actor.adapters.tensor_vector import TensorVector
from millpond_actor.device_driver import DeviceDriver
from millpond_actor.driver import Driver, call_env
from millpond_actor.environments import open_vector
from millpond_actor.heartbeat import Heartbeat
from millpond_actor.rollout import Rollout
from millpond_actor.settings import Assignment
from millpond_actor.simulator_checks import check_before_steps
from millpond_actor.vectors.base import Vector
from millpond_actor.vectors.info_log import InfoLog
from millpond_actor.vectors.seeds import Numbering, first_training_seed
from millpond_core.client.run import RunClient
from millpond_core.client.writer import Writer
from millpond_core.data.seeding import seed_globals
from millpond_core.errors import ChunkError, EnvError, MillpondError, RunFinishedError
from millpond_core.execution.choice import Workload, choose_runner
from millpond_core.execution.precision import set_precision
from millpond_core.policies.base import Policy, make_policy
from millpond_core.policies.spaces import Spaces
from millpond_core.system.run_info import RECENT_EPISODES, Environment
from millpond_core.tensors.convert import resolve_device

log = logging.getLogger("millpond")

# What compiling a small network's `act` costs and saves on a CPU.
_SECONDS_TO_COMPILE = 6.0
_SECONDS_SAVED = 0.0001


def run_actor(
    client: RunClient,
    lanes: int | None,
    changes: Mapping[str, Any],
    metrics: CollectorRegistry,
    heartbeat: Heartbeat | None = None,
) -> None:
    """Acts for a run until it finishes. An environment that fails is made anew.

    Args:
        client: The connection to the run's server.
        lanes: This actor's number of lanes, or None for the run's.
        changes: The keys of the run's [actor] section that this actor overrides.
        metrics: The registry for the actor's metrics.
        heartbeat: The one that a watchdog reads, if there is a watchdog.

    Raises:
        ConfigError: The environment or the settings do not fit the run.
        EnvError: The environment has failed `actor.max_failures` times in a row.
    """
    log.info("waiting for a learner to publish the run's settings")
    if run := client.wait_for_settings():
        job = Assignment.from_json(run.settings).overridden(lanes, changes)
        _Actor(client, job, run.spaces, _Metrics(metrics), heartbeat or Heartbeat()).run()
    log.info("the run has finished")


def load_published(policy: Policy, weights: Mapping[str, torch.Tensor]) -> None:
    """Loads the learner's weights into a policy, without waiting for a GPU that it is on."""
    if (like := next(policy.parameters(), None)) is not None and not like.is_cpu:
        weights = {name: each.to(like.device, non_blocking=True) for name, each in weights.items()}
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        raise MillpondError(f"the run's weights do not fit this policy: {error}") from None


class _Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"millpond_actor_{name}", meaning, registry=registry)

        self.steps = counter("steps", "Steps that this actor has taken, over all its lanes.")
        self.episodes = counter("episodes", "Episodes that have ended in this actor's lanes.")
        self.blocked_seconds = counter(
            "blocked_seconds", "Seconds that this actor has spent waiting for credit."
        )
        self.env_failures = counter(
            "env_failures", "Times that this actor's environment has failed."
        )
        self.policy_version = Gauge(
            "millpond_actor_policy_version",
            "Version of the policy that this actor is running.",
            registry=registry,
        )


class _Actor:
    def __init__(
        self,
        client: RunClient,
        job: Assignment,
        spaces: bytes,
        metrics: _Metrics,
        heartbeat: Heartbeat,
    ) -> None:
        """`spaces` are those that the run has already, as JSON, or are empty."""
        self._spaces_of_run = spaces
        self._client = client
        self._job = job
        self._metrics = metrics
        self._heartbeat = heartbeat
        heartbeat.configure(job.actor.max_failures, job.actor.hang_seconds)
        metrics.env_failures.inc(heartbeat.failures)  # These are the failures of earlier processes.

    def run(self) -> None:
        while error := self._run_one_vector():
            self._metrics.env_failures.inc()
            for note in getattr(error, "__notes__", ()):
                log.info("%s", note)
            self._heartbeat.fail(str(error))

    def _run_one_vector(self) -> MillpondError | None:
        """Makes a vector and steps it. Returns its failure, or None once the run has finished.

        Each vector has a writer of its own, so its lanes are never joined to those of the last.
        """
        job = self._job
        with ExitStack() as stack:
            try:
                numbering = Numbering(first_training_seed(job.seed), self._reserve_seeds)
                # The global generators take the seed of one episode, so no two actors share them.
                _, seeds = numbering.take(1)
                seed = int(seeds[0])
                vector = self._open(seed)
                stack.callback(self._close, vector)
                vector.numbering = numbering
                policy, rollout = self._prepare(vector, self._report(vector), seed)
                stack.enter_context(suppress(RunFinishedError))
                writer = self._client.actor_writer(
                    job.tables,
                    lanes=vector.lanes,
                    chunk_length=job.actor.chunk_length,
                    env_failures=self._heartbeat.failures,
                )
                self._act(stack.enter_context(writer), policy, rollout, vector.info_log)
            except RunFinishedError:
                raise  # It is a ChunkError, but no failure. The stack suppresses it.
            except (EnvError, ChunkError) as error:
                return error
        return None

    def _reserve_seeds(self, count: int) -> int:
        with self._heartbeat.paused():
            return self._client.reserve_seeds(count)

    def _open(self, seed: int) -> Vector:
        job = self._job
        seed_globals(seed)
        make = partial(open_vector, to_record=True, seed=seed)
        return call_env(self._heartbeat, make, job.env, job.actor)

    def _report(self, vector: Vector) -> Spaces:
        """Checks the environment, and describes it to the server. Returns the learner's spaces."""
        job = self._job
        check_before_steps(vector, job.policy, job.env.allow_obs_statistics, log.warning)
        spaces = vector.spaces.to_json().encode()
        # The server compares the text, which can differ for spaces that one policy fits.
        if self._spaces_of_run and vector.spaces.match(Spaces.from_json(self._spaces_of_run)):
            spaces = self._spaces_of_run
        environment = Environment(**vector.identity._asdict(), lanes=vector.lanes)
        self._client.report_environment(spaces, environment)
        return Spaces.from_json(spaces)

    def _prepare(self, vector: Vector, spaces: Spaces, seed: int) -> tuple[Policy, Rollout]:
        job = self._job
        torch.manual_seed(seed)
        kind = DeviceDriver if isinstance(vector, TensorVector) else Driver
        if isinstance(vector, TensorVector):
            device = vector.simulator.device
        else:
            device = resolve_device(job.actor.device)
        policy = make_policy(job.policy, spaces).to(device).eval()
        log.info("stepping %d lanes of %s, seeded from %d", vector.lanes, job.env.id, seed)
        log.info("the policy acts on %s", device)
        runner = choose_runner(
            key="actor.compile",
            setting=job.actor.compile,
            device=device,
            owners=[policy],
            workload=Workload(
                job.steps_per_actor / vector.lanes, _SECONDS_SAVED, _SECONDS_TO_COMPILE
            ),
            methods={type(policy): ("act",)},
        )
        set_precision(job.actor.precision, [policy])
        driver = kind(vector, policy, device, heartbeat=self._heartbeat, runner=runner)
        if runner.records:
            driver.warm_up()  # Compiling in mid-chunk would outlast the lease on the credit.
        return policy, Rollout(driver, job.replays)

    def _act(self, writer: Writer, policy: Policy, rollout: Rollout, info_log: InfoLog) -> None:
        """Writes a chunk for each grant of credit, until the run finishes."""
        loaded_version = 0
        episodes = 0
        while True:
            asked_at = time.monotonic()
            if (newest := writer.next_policy()) is None:
                return
            self._metrics.blocked_seconds.inc(time.monotonic() - asked_at)
            if newest.version != loaded_version:
                load_published(policy, newest.weights)
                loaded_version = newest.version
                self._metrics.policy_version.set(loaded_version)
            columns, state = rollout.collect(
                writer.credit, on_gpu=writer.shares_gpu(rollout.device)
            )
            self._client.write_with_totals(writer, columns, state, info_log.take())
            self._heartbeat.count_chunk()
            skipped = int(np.sum(columns.get("skip", 0)))
            self._metrics.steps.inc(columns["reward"].size - skipped)
            ended = int(np.sum(columns["terminated"] | columns["truncated"]))
            self._metrics.episodes.inc(ended)
            if episodes < RECENT_EPISODES <= episodes + ended:
                for warning in info_log.describe_missing():
                    log.warning("%s", warning)
            episodes += ended

    def _close(self, vector: Vector) -> None:
        with suppress(EnvError):  # A vector that has failed may well fail here too.
            call_env(self._heartbeat, vector.close)
