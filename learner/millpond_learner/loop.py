"""The learning loop: set the run up, then update and publish the policy until the run is done."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from prometheus_client import CollectorRegistry

from millpond_core.client.run import RunClient
from millpond_core.data.batch import Batch
from millpond_core.errors import ConfigError, MillpondError, PolicyTakenError
from millpond_core.policies.base import Policy
from millpond_core.policies.files.policy_file import load_policy, read_policy
from millpond_core.policies.spaces.inputs import describe_inputs
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.activity import busy
from millpond_core.system.run_folder import ENVIRONMENT, has_checkpoint
from millpond_core.system.run_info import RECENT_EPISODES, read_environment, write_environment
from millpond_core.system.stopping import saving
from millpond_core.tensors.convert import resolve_device
from millpond_core.tensors.transfer import needing_gpu_memory
from millpond_learner import ranks
from millpond_learner.algorithms.base import Algorithm
from millpond_learner.algorithms.factory import make_algorithm
from millpond_learner.algorithms.guard import Guard
from millpond_learner.batches.feeding import open_batches
from millpond_learner.batches.mixing import check_datasets
from millpond_learner.follower import dismiss_followers, start_followers
from millpond_learner.reporting.evaluations import Evaluations, Evaluator
from millpond_learner.reporting.report import Report
from millpond_learner.saving.checkpoint import load_newest_checkpoint
from millpond_learner.saving.opponents import OpponentFiles
from millpond_learner.saving.saver import LOSS, restore_run, save_last, save_run
from millpond_learner.settings import Job, OffPolicySettings
from millpond_learner.trackers.base import Tracker
from millpond_learner.updates import Updater, sample_options

log = logging.getLogger("millpond")

CLAIM_SECONDS = 15.0
"""How long a server may take to notice that the last publisher has gone."""


def run_learner(
    client: RunClient,
    job: Job,
    registry: CollectorRegistry,
    evaluator: Evaluator | None = None,
    find_spaces: Callable[[], Spaces] | None = None,
    trackers: Sequence[Tracker] = (),
) -> None:
    """Trains until the run is done. It resumes from the job's checkpoint, if there is one.

    The leading learner of a run with no actors reports the spaces itself, from `find_spaces`.
    """
    client.check_has_every_shard()
    report = Report(job.folder, job.learner.table, registry, job.acting_policy, trackers)
    if resumes := has_checkpoint(job.folder):
        report.load_state_dict(load_newest_checkpoint(job.folder)["report"])
    if reason := _reason_to_stop(job, report.latest):
        log.info("this run has finished already")
        dismiss_followers()
        report.summarize(reason)
        if job.leads:
            _announce(client, job, report)
        try:
            read_policy(job.folder)
        except MillpondError as error:
            log.warning("%s", error)
    else:
        if job.leads:
            _announce(client, job, report)
        if find_spaces:
            client.report_environment(find_spaces().to_json().encode())
        cure = f'lower the batch sizes of learners.{job.name}, or set its table\'s device to "cpu"'
        with needing_gpu_memory("training", cure):
            _train(client, job, report, resumes, evaluator)
    if job.leads:
        client.finish()
    elif _reason_to_stop(job, report.latest) and client.wait_for_settings():
        _play_on(client, job, report)


def _play_on(client: RunClient, job: Job, report: Report) -> None:
    """Leaves the last policy to the actors, and stays to give it to a server that starts again."""
    log.info("this learner has had its steps, and its policy plays on until the run has finished")
    policy = load_policy(job.folder)
    OpponentFiles(client, job, report).start(policy)
    version = report.latest["policy_version"]
    client.publish_last(policy.state_dict(), name=job.name, after_version=version)
    client.wait_for_the_end()


def _train(
    client: RunClient, job: Job, report: Report, resumes: bool, evaluator: Evaluator | None
) -> None:
    device = resolve_device(job.learner.device)
    algorithm = _wait_for_algorithm(client, job, report, device)
    if algorithm is None:
        dismiss_followers()
        if job.leads:
            raise ConfigError(
                "this server's run has finished: start the server again to train further, or with "
                "another --out for a new run"
            )
        log.warning("the run finished before this learner had a batch")
        return
    if resumes:
        restore_run(job, algorithm)
        log.info("resuming after %s steps", f"{report.latest.get('env_steps', 0):,}")
    save_run(job, algorithm, report)

    group = start_followers(job, algorithm, report.latest.get("updates", 0))
    guard = Guard(algorithm)
    evaluations = (
        Evaluations(evaluator, algorithm.policy, report, job.folder) if evaluator else None
    )
    opponents = OpponentFiles(client, job, report)
    options = sample_options(algorithm, job)
    # The sampler opens before the first publish, so that the actors' first credit fits its batches.
    with open_batches(client, job, options, device, group) as sampler:
        updater = Updater(client, job, algorithm, guard, sampler, report.latest)
        _publish_first(client, job, algorithm.policy, report.latest.get("policy_version", 0))
        opponents.start(algorithm.policy)
        log.info("training with %s on %s", job.learner.algorithm, device)
        if isinstance(job.learner, OffPolicySettings):
            log.info("batches_per_fetch is %d in effect", job.learner.batches_per_fetch)
        stopped_by = "failure"
        try:
            stopped_by = _update_until_done(
                job, algorithm, updater, report, guard, evaluations, opponents
            )
            updater.stop_followers()
        except KeyboardInterrupt:
            stopped_by = "failure" if ranks.has_lost_one() else "interrupt"
            raise
        finally:
            if report.latest:
                with saving(LOSS), busy("saving the run"):
                    guard.abandon_update()
                    save_last(job, algorithm, report, stopped_by)
    if evaluations and report.latest:
        client.finish()  # The actors need not wait for the last evaluation.
        evaluations.finish()
        with saving(loss=None):
            save_last(job, algorithm, report, stopped_by)


def _announce(client: RunClient, job: Job, report: Report) -> None:
    """Tells the server what the actors need, and what a resumed run has used so far."""
    client.announce(
        job.actor_settings,
        fingerprint=job.fingerprint,
        environment=read_environment(job.folder) if report.latest else None,
        seeds_used=report.latest.get("reserved_seeds", 0),
    )


def _wait_for_algorithm(
    client: RunClient, job: Job, report: Report, device: torch.device
) -> Algorithm | None:
    """Makes the algorithm once the spaces are known. Returns None if the run finishes first."""
    if not job.run.is_offline:
        log.info("waiting for an actor to report the environment's spaces")
    run = client.wait_for_environment()
    if run is None:
        return None
    if run.environment:
        with report.trying_to_write(ENVIRONMENT):
            write_environment(job.folder, run.environment)

    def example() -> Batch:
        with client.sample(job.learner.table, 1, shares={}) as batches:
            return next(batches)

    spaces = Spaces.from_json(run.spaces, job.learner.table)
    check_datasets(client, job, spaces)
    if job.run.is_offline:
        _check_has_windows(client, job)
    try:
        algorithm = make_algorithm(job, spaces, device, example)
    except StopIteration:
        return None
    for name, reading in describe_inputs(spaces, algorithm.policy.settings).items():
        log.info("the policy's input %s is %s", name, reading)
    return algorithm


def _check_has_windows(client: RunClient, job: Job) -> None:
    """Refuses a loaded table with nothing to draw, since no actor will add to it."""
    tables = client.totals()["tables"]
    for name in job.learner.table_names:
        if not tables[name]["ready_steps"]:
            raise ConfigError(
                f'table "{name}" has no window to draw, and with run.actors = 0 never will: lower '
                f'tables.{name}.window to fit its episodes, or set episode_ends = "pad"'
            )


def _publish_first(client: RunClient, job: Job, policy: Policy, last_version: int) -> None:
    """Publishes the first weights, and retries while another publisher holds their name.

    A learner whose machine was cut off seems to hold it until the server notices.
    """
    deadline = time.monotonic() + CLAIM_SECONDS
    has_warned = False
    while True:
        try:
            client.publish_first(policy.state_dict(), name=job.name, after_version=last_version)
            return
        except PolicyTakenError as error:
            if time.monotonic() > deadline:
                raise
            if not has_warned:
                log.warning("%s; waiting %g s for it to go", error, CLAIM_SECONDS)
            has_warned = True
        time.sleep(0.5)


def _update_until_done(
    job: Job,
    algorithm: Algorithm,
    updater: Updater,
    report: Report,
    guard: Guard,
    evaluations: Evaluations | None,
    opponents: OpponentFiles,
) -> str:
    """Returns why the run stopped, as summary.json names it."""
    saved_at = time.monotonic()
    while True:
        try:
            report.add(updater.update())
        except StopIteration:
            return "finish"
        if reason := _reason_to_stop(job, report.latest):
            return reason
        if evaluations:
            evaluations.after_update()
        opponents.after_update(algorithm.policy)
        if time.monotonic() - saved_at >= job.learner.checkpoint_seconds:
            save_run(job, algorithm, report)
            guard.note_checkpoint()
            saved_at = time.monotonic()


def _reason_to_stop(job: Job, line: dict[str, Any]) -> str | None:
    """Returns the key of [run] that this line of metrics meets. A learner that plays has one."""
    if not (job.plays and line):
        return None
    target = job.run.until_return if job.leads else None
    if job.run.is_offline:
        mean_return = (line["evaluation"] or {}).get("mean_return")
    else:
        mean_return = line["mean_return"] if line["episodes"] >= RECENT_EPISODES else None
    if target is not None and mean_return is not None and mean_return >= target:
        return "until_return"
    return "steps" if line["env_steps"] >= job.run.steps else None
