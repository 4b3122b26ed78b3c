"""The learning loop: set the run up, then take batches, update and publish until it is done."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from prometheus_client import CollectorRegistry

from millpond_core.arrays import resolve_device
from millpond_core.batch import Batch
from millpond_core.client.client import Client
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.manifest import read_manifest, write_manifest
from millpond_core.policies.base import Policy, make_policy
from millpond_core.policies.file import save_policy
from millpond_core.policies.settings import PolicySettings
from millpond_core.proto import replay_pb2 as pb
from millpond_core.run_folder import CHECKPOINT, ENVIRONMENT, POLICY
from millpond_core.settings import MAIN
from millpond_core.spaces import Spaces
from millpond_core.wire import NAME_TAKEN
from millpond_learner.algorithm import Algorithm
from millpond_learner.checkpoint import load_checkpoint, save_checkpoint
from millpond_learner.guard import Guard
from millpond_learner.intake import Intake
from millpond_learner.report import Report
from millpond_learner.settings import ALGORITHMS, LearnerSettings, RunSettings

log = logging.getLogger("millpond")
CLAIM_SECONDS = 15.0
"""How long a server may take to notice that the last publisher has gone."""
EPISODES_FOR_A_MEAN = 100


@dataclass(frozen=True)
class Job:
    """The learner named "main" leads: actors follow its policy, and it ends the run."""

    name: str
    learner: LearnerSettings
    policy: PolicySettings
    run: RunSettings
    for_actors: bytes
    fingerprint: str
    folder: Path


def run_learner(client: Client, job: Job, metrics: CollectorRegistry) -> None:
    """Goes on from the checkpoint in the job's folder, if there is one."""
    report = Report(job.folder, job.learner.table, metrics)
    saved = load_checkpoint(path) if (path := job.folder / CHECKPOINT).exists() else None
    if saved:
        report.load_state_dict(saved["report"])
    if reason := _reason_to_stop(job, report.latest):
        log.info("this run has finished already")
        report.summarize(reason)
        if job.name == MAIN:
            _announce(client, job, report)
    else:
        _train(client, job, report, saved)
    if job.name == MAIN:
        client.finish()


def _train(client: Client, job: Job, report: Report, saved: Any) -> None:
    device = resolve_device(job.learner.device)
    if job.name == MAIN:
        _announce(client, job, report)
    log.info("waiting for an actor to report the environment's spaces")
    if (run := client._connection.wait_for_run(lambda run: run.spaces)) is None:
        return _too_late(job)
    client._connection.update_run(pb.Run(fingerprint=run.fingerprint))
    if run.HasField("environment"):
        with report.trying_to_write(ENVIRONMENT):
            write_manifest(job.folder, run.environment)

    def example() -> Batch:
        with client.sample(job.learner.table, 1, shares={}) as batches:
            return next(batches)

    kind: type[Algorithm] = ALGORITHMS.load(job.learner.algorithm)
    try:
        model = kind._own_model(job.learner, example) or job.policy
    except StopIteration:
        return _too_late(job)
    torch.manual_seed(job.run.seed)
    policy = make_policy(model, Spaces.from_json(run.spaces)).to(device)
    algorithm = kind(policy, job.learner)
    if saved:
        _restore(job, algorithm, saved)
        log.info("resuming after %s steps", f"{report.latest.get('env_steps', 0):,}")
    _save(job, algorithm, report)
    guard = Guard(algorithm)
    options = algorithm.sample_options()
    if policy.return_moments is not None and options.get("fields"):
        options["fields"] = [*options["fields"], "discounted_return"]

    # The sampler opens before the first publish, so that the first credit fits its batches.
    with (
        client.sample(job.learner.table, device=device, **options) as batches,
        closing(Intake(client, batches, policy, report.latest)) as intake,
    ):
        _claim(client, job, policy, report.latest.get("policy_version", 0))
        log.info("training with %s on %s", job.learner.algorithm, device)
        stopped_by = "failure"
        try:
            stopped_by = _learn(client, job, algorithm, intake, report, guard)
        except KeyboardInterrupt:
            stopped_by = "interrupt"
            raise
        finally:
            if report.latest:
                guard.abandon_update()
                _save(job, algorithm, report, last=True)
                report.summarize(stopped_by)


def _announce(client: Client, job: Job, report: Report) -> None:
    environment = read_manifest(job.folder) if report.latest else None
    run = pb.Run(settings=job.for_actors, fingerprint=job.fingerprint, environment=environment)
    client._connection.reserve_seeds(0, at_least=report.latest.get("reserved_seeds", 0))
    client._connection.update_run(run)


def _claim(client: Client, job: Job, policy: Policy, last_version: int) -> None:
    """The first publish. A learner whose machine was cut off may still seem to hold the name."""
    client._versions[job.name] = last_version
    deadline, told = time.monotonic() + CLAIM_SECONDS, False
    while True:
        try:
            client.publish(policy.state_dict(), name=job.name)
            return
        except MillpondError as error:
            if NAME_TAKEN not in str(error) or time.monotonic() > deadline:
                raise
            if not told:
                log.warning("%s; waiting %g s for it to go", error, CLAIM_SECONDS)
            told = True
        time.sleep(0.5)


def _too_late(job: Job) -> None:
    if job.name == MAIN:
        raise ConfigError("this server's run has finished: start a new server for a new run")
    log.warning("the run finished before this learner had a batch")


def _learn(
    client: Client, job: Job, algorithm: Algorithm, intake: Intake, report: Report, guard: Guard
) -> str:
    """Returns what stopped it."""
    policy, run = algorithm.policy, job.run
    saved_at = time.monotonic()
    while True:
        try:
            figures = algorithm.update(intake, min(intake.steps / run.steps, 1.0))
        except StopIteration:
            return "finish"
        skipped = guard.check(figures)
        status = intake.end_update(job.learner.table)
        version = client.publish(policy.state_dict(), name=job.name)
        report.add(intake, status, version, figures, skipped)
        if reason := _reason_to_stop(job, report.latest):
            return reason
        if time.monotonic() - saved_at >= job.learner.checkpoint_seconds:
            _save(job, algorithm, report)
            guard.note_checkpoint()
            saved_at = time.monotonic()


def _reason_to_stop(job: Job, line: dict[str, Any]) -> str | None:
    if job.name != MAIN or not line:
        return None
    target = job.run.until_return
    settled = target is not None and line["episodes"] >= EPISODES_FOR_A_MEAN
    if settled and line["mean_return"] is not None and line["mean_return"] >= target:
        return "until_return"
    return "steps" if line["env_steps"] >= job.run.steps else None


def _save(job: Job, algorithm: Algorithm, report: Report, last: bool = False) -> None:
    """The checkpoint comes second: once it says that the run is over, nothing is saved again."""
    state = {
        "policy": algorithm.policy.state_dict(),
        "algorithm": algorithm.state_dict(),
        "report": report.state_dict(),
        "random": torch.get_rng_state(),
    }
    try:
        if report.latest:
            save_policy(algorithm.policy, job.folder / POLICY)
        save_checkpoint(state, job.folder / CHECKPOINT)
    except OSError as error:
        fault = f"cannot save to {job.folder}, so the last checkpoint stands: {error.strerror}"
        if last:
            raise MillpondError(fault) from None
        log.warning("%s", fault)
    if report.latest:
        report.draw(last)


def _restore(job: Job, algorithm: Algorithm, saved: Any) -> None:
    try:
        algorithm.policy.load_state_dict(saved["policy"])
        algorithm.load_state_dict(saved["algorithm"])
    except (KeyError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"{job.folder / CHECKPOINT} does not fit this policy and algorithm: {error}"
        ) from None
    torch.set_rng_state(saved["random"])
