"""The learning loop: set the run up, then take batches, update and publish until it is done."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
from prometheus_client import CollectorRegistry

from millpond_core.arrays import resolve_device
from millpond_core.client.client import Client
from millpond_core.errors import MillpondError
from millpond_core.policies.base import Policy, make_policy
from millpond_core.policies.file import save_policy
from millpond_core.policies.settings import PolicySettings
from millpond_core.proto import replay_pb2 as pb
from millpond_core.run_folder import POLICY
from millpond_core.settings import MAIN
from millpond_core.spaces import Spaces
from millpond_learner.algorithm import Algorithm
from millpond_learner.intake import Intake
from millpond_learner.report import Report
from millpond_learner.settings import ALGORITHMS, LearnerSettings, RunSettings

log = logging.getLogger("millpond")
SAVE_SECONDS = 30.0
EPISODES_FOR_A_MEAN = 100


@dataclass(frozen=True)
class Job:
    """The learner named "main" leads: actors follow its policy, and it ends the run."""

    name: str
    learner: LearnerSettings
    policy: PolicySettings
    run: RunSettings
    for_actors: bytes
    folder: Path


def run_learner(client: Client, job: Job, metrics: CollectorRegistry) -> None:
    device = resolve_device(job.learner.device)
    report = Report(job.folder, job.learner.table, metrics)
    if job.name == MAIN:
        client._connection.update_run(pb.Run(settings=job.for_actors))
    log.info("waiting for an actor to report the environment's spaces")
    if (run := client._connection.wait_for_run(lambda run: run.spaces)) is None:
        raise MillpondError("this server's run has finished: start a new server for a new run")
    torch.manual_seed(job.run.seed)
    policy = make_policy(job.policy, Spaces.from_json(run.spaces)).to(device)
    algorithm: Algorithm = ALGORITHMS.load(job.learner.algorithm)(policy, job.learner)
    options = algorithm.sample_options()
    if policy.return_moments is not None and options.get("fields"):
        options["fields"] = [*options["fields"], "discounted_return"]

    # The sampler opens before the first publish, so that the first credit fits its batches.
    with (
        client.sample(job.learner.table, device=device, **options) as batches,
        closing(Intake(client, batches, policy)) as intake,
    ):
        client.publish(policy.state_dict(), name=job.name)
        log.info("training with %s on %s", job.learner.algorithm, device)
        stopped_by = "failure"
        try:
            stopped_by = _learn(client, job, algorithm, intake, report)
        except KeyboardInterrupt:
            stopped_by = "interrupt"
            raise
        finally:
            if report.latest:
                if _is_finite(policy):
                    save_policy(policy, job.folder / POLICY)
                report.summarize(stopped_by)
    if job.name == MAIN:
        client.finish()


def _learn(client: Client, job: Job, algorithm: Algorithm, intake: Intake, report: Report) -> str:
    """Returns what stopped it."""
    policy, run = algorithm.policy, job.run
    saved_at = time.monotonic()
    while True:
        try:
            figures = algorithm.update(intake, min(intake.steps / run.steps, 1.0))
        except StopIteration:
            return "finish"
        if not _is_finite(policy):
            raise MillpondError(f"the weights are no longer finite after an update with {figures}")
        status = intake.status()
        report.add(intake, status, client.publish(policy.state_dict(), name=job.name), figures)
        if job.name == MAIN:
            settled = status["episodes"] >= EPISODES_FOR_A_MEAN and run.until_return is not None
            if settled and status["mean_return"] >= run.until_return:
                return "until_return"
            if intake.steps >= run.steps:
                return "steps"
        if time.monotonic() - saved_at >= SAVE_SECONDS:
            save_policy(policy, job.folder / POLICY)
            saved_at = time.monotonic()


def _is_finite(policy: Policy) -> bool:
    with torch.no_grad():
        return bool(torch.nn.utils.get_total_norm(policy.parameters(), foreach=True).isfinite())
