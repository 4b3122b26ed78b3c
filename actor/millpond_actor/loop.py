"""The acting loop: join a run, then take credit, step and write until it finishes."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from prometheus_client import CollectorRegistry, Counter, Gauge

from millpond_actor.adapters.tensor_vector import TensorVector
from millpond_actor.checks.simulator import check_before_steps
from millpond_actor.environments import open_vector
from millpond_actor.games.learning_player import LearningPlayer
from millpond_actor.games.published import PublishedOpponents
from millpond_actor.games.rollout import GameRollout, check_has_rivals
from millpond_actor.games.seating import Seating, as_a_game
from millpond_actor.heartbeat import Heartbeat
from millpond_actor.recording.chunks import Collected, Credit
from millpond_actor.recording.rollout import Rollout
from millpond_actor.settings import Assignment, Side
from millpond_actor.stepping.acting import Acting
from millpond_actor.stepping.device_driver import DeviceDriver
from millpond_actor.stepping.driver import Driver, call_env
from millpond_actor.vectors.base import Vector
from millpond_actor.vectors.info_log import InfoLog
from millpond_actor.vectors.multi_agent import MultiAgentVector
from millpond_actor.vectors.seeds import Numbering, first_training_seed
from millpond_core.client.actor_writer import ActorWriter
from millpond_core.client.run import RunClient
from millpond_core.data.seeding import seed_globals
from millpond_core.errors import ChunkError, EnvError, MillpondError, RunFinishedError
from millpond_core.execution.choice import Workload, choose_runner
from millpond_core.execution.precision import set_precision
from millpond_core.execution.runner import Runner
from millpond_core.policies.base import Policy, make_policy
from millpond_core.policies.spaces.supported import Spaces, spaces_of_run
from millpond_core.system.activity import busy
from millpond_core.system.run_info import RECENT_EPISODES, Environment
from millpond_core.tensors.convert import resolve_device

log = logging.getLogger("millpond")

# What compiling a small network's `act` costs and saves on a CPU.
_SECONDS_TO_COMPILE = 6.0
_SECONDS_SAVED = 0.0001

_Collect: TypeAlias = Callable[[Mapping[str, Credit]], dict[str, Collected]]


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


@dataclass
class _Role:
    """What an actor has for one side. `version` is that of the weights which are loaded."""

    name: str
    acting: Acting
    writer: ActorWriter
    version: int = 0
    is_learning: bool = True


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
            try:
                self._heartbeat.fail(str(error))
            except EnvError as last:
                raise last from error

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
                actings, collect = self._prepare(vector, seed)
                stack.enter_context(suppress(RunFinishedError))
                roles = [
                    _Role(side.name, acting, stack.enter_context(self._writer(side, acting)))
                    for side, acting in zip(job.sides, actings, strict=True)
                ]
                self._act(roles, collect, vector.info_log)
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
        with busy("making the environment"):
            return call_env(self._heartbeat, make, job.env, job.actor)

    def _report(self, vector: Vector, spaces: list[Spaces]) -> list[Spaces]:
        """Checks each side's spaces, and describes them to the server. Returns the learners'."""
        job = self._job
        by_table: dict[str, Spaces] = {}
        for side, own in zip(job.sides, spaces, strict=True):
            check_before_steps(vector, own, side.policy, job.env.allow_obs_statistics, log.warning)
            by_table |= dict.fromkeys(side.tables, own)
        text, known = spaces_of_run(by_table), self._spaces_of_run
        # The server compares the text, which can differ for spaces that one policy fits.
        if known and all(own.match(Spaces.from_json(known, t)) for t, own in by_table.items()):
            text = known
        environment = Environment(**vector.identity._asdict(), lanes=vector.lanes)
        self._client.report_environment(text, environment)
        return [Spaces.from_json(text, side.tables[0]) for side in job.sides]

    def _prepare(self, vector: Vector, seed: int) -> tuple[list[Acting], _Collect]:
        """Returns the policy of each side, and what collects their chunks."""
        job = self._job
        torch.manual_seed(seed)
        log.info("stepping %d lanes of %s, seeded from %d", vector.lanes, job.env.id, seed)
        if job.agents or job.self_play:
            as_a_game(vector, "[agents]" if job.agents else "[self_play]")
        if isinstance(vector, MultiAgentVector):
            return self._prepare_games(vector, seed)
        (side,), (spaces,) = job.sides, self._report(vector, [vector.spaces])
        kind = DeviceDriver if isinstance(vector, TensorVector) else Driver
        if isinstance(vector, TensorVector):
            device = vector.simulator.device
        else:
            device = resolve_device(job.actor.device)
        policy, runner = self._policy_of(side, spaces, device, vector.lanes)
        driver = kind(vector, policy, device, heartbeat=self._heartbeat, runner=runner)
        if runner.records:
            driver.warm_up()  # Compiling in mid-chunk would outlast the lease on the credit.
        rollout = Rollout(driver, side.replays)

        def collect(credits: Mapping[str, Credit]) -> dict[str, Collected]:
            credit = credits[side.name]
            columns, state = rollout.collect(credit.length, credit.shares_gpu)
            return {side.name: Collected(columns, state, vector.info_log.take())}

        return [driver.acting], collect

    def _prepare_games(self, vector: MultiAgentVector, seed: int) -> tuple[list[Acting], _Collect]:
        job = self._job
        names = [side.name for side in job.sides]
        seating = Seating(vector, job.agents, names)
        if job.self_play:
            check_has_rivals(seating, names)
        reported = self._report(vector, [*map(seating.spaces_of, names)])
        device = resolve_device(job.actor.device)
        actings, players = [], {}
        for side, spaces in zip(job.sides, reported, strict=True):
            seats = seating.seats_of(side.name)
            lanes = vector.lanes // vector.agents * len(seats)
            policy, runner = self._policy_of(side, spaces, device, lanes)
            actings.append(acting := Acting(policy, device, lanes, runner))
            players[side.name] = LearningPlayer(vector, seats, acting, side.replays)
            if runner.records:
                players[side.name].warm_up()
        publishing = names if job.self_play else names[:1] if job.saved_opponents else []
        published = PublishedOpponents(self._client, publishing)
        rollout = GameRollout(
            vector, seating, players, published, job.self_play, seed, self._heartbeat
        )
        return actings, rollout.collect

    def _policy_of(
        self, side: Side, spaces: Spaces, device: torch.device, lanes: int
    ) -> tuple[Policy, Runner]:
        job = self._job
        policy = make_policy(side.policy, spaces).to(device).eval()
        log.info("the policy acts on %s", device)
        runner = choose_runner(
            key="actor.compile",
            setting=job.actor.compile,
            device=device,
            owners=[policy],
            workload=Workload(job.steps_per_actor / lanes, _SECONDS_SAVED, _SECONDS_TO_COMPILE),
            methods={type(policy): ("act",)},
        )
        set_precision(job.actor.precision, [policy])
        return policy, runner

    def _writer(self, side: Side, acting: Acting) -> ActorWriter:
        return self._client.actor_writer(
            side.name,
            side.tables,
            lanes=acting.lanes,
            chunk_length=self._job.actor.chunk_length,
            env_failures=self._heartbeat.failures,
            asks_early=side is self._job.sides[0],
        )

    def _act(self, roles: list[_Role], collect: _Collect, info_log: InfoLog) -> None:
        """Writes a chunk of each side for each grant of credit, until the run finishes."""
        episodes = 0
        while credits := self._wait_for_credit(roles):
            chunks = collect(credits)
            ended = 0
            # The first side comes last, because it asks for its next credit as it writes.
            for role in reversed(roles):
                if chunk := chunks.get(role.name):
                    role.writer.write_with_totals(*chunk)
                    columns = chunk.columns
                    skipped = int(np.sum(columns.get("skip", 0)))
                    self._metrics.steps.inc(columns["reward"].size - skipped)
                    ended += int(np.sum(columns["terminated"] | columns["truncated"]))
                role.writer.give_credit_back()
            self._heartbeat.count_chunk()
            self._metrics.episodes.inc(ended)
            if episodes < RECENT_EPISODES <= episodes + ended:
                for warning in info_log.describe_missing():
                    log.warning("%s", warning)
            episodes += ended

    def _wait_for_credit(self, roles: list[_Role]) -> dict[str, Credit]:
        """Gets credit and weights for each side that still learns, or none if the run has finished.

        Every actor asks in the same order, and has given back all that it had. So no two can each
        hold credit that the other is waiting for.
        """
        credits = {}
        for role in (each for each in roles if each.is_learning):
            asked_at = time.monotonic()
            newest = role.writer.next_policy()
            self._metrics.blocked_seconds.inc(time.monotonic() - asked_at)
            if newest is None and role is roles[0]:
                return {}
            if newest is None:
                role.is_learning = False
                newest = next(self._client.watch(role.name), None)
            else:
                shares_gpu = role.writer.shares_gpu(role.acting.device)
                credits[role.name] = Credit(role.writer.credit, newest.version, shares_gpu)
            if newest and newest.version != role.version:
                load_published(role.acting.policy, newest.weights)
                role.version = newest.version
        self._metrics.policy_version.set(roles[0].version)
        return credits

    def _close(self, vector: Vector) -> None:
        with suppress(EnvError):  # A vector that has failed may well fail here too.
            call_env(self._heartbeat, vector.close)
