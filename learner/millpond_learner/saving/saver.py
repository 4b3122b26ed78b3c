"""What a learner saves of a run as it goes, and how it resumes from that."""

import logging

import torch

from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.files.policy_file import dump_policy
from millpond_core.system.files import remake_folder, why_unwritable, write_atomically
from millpond_core.system.run_folder import CHECKPOINT, POLICY, PREVIOUS_CHECKPOINT
from millpond_core.system.stopping import saving
from millpond_core.tensors.convert import resolve_device
from millpond_learner.algorithms.base import Algorithm
from millpond_learner.algorithms.optimizer import optimizers_of
from millpond_learner.reporting.report import Report
from millpond_learner.saving.checkpoint import load_newest_checkpoint, save_checkpoint
from millpond_learner.settings import Job

log = logging.getLogger("millpond")

LOSS = "the updates since the last checkpoint are lost"


def save_run(job: Job, algorithm: Algorithm, report: Report) -> None:
    """Writes the policy, the checkpoint and the curve. A failure is only a warning."""
    try:
        with saving(LOSS):
            _write(job, algorithm, report)
    except OSError as error:
        report.count_failed_write()
        log.warning("%s", _fault(job, error))
    if report.latest:
        report.draw(last=False)


def save_last(job: Job, algorithm: Algorithm, report: Report, stopped_by: str) -> None:
    """Writes all that `save_run` does, and the summary. A failure is an error."""
    try:
        remake_folder(job.folder)
        _write(job, algorithm, report)
    except OSError as error:
        raise MillpondError(_fault(job, error)) from None
    report.summarize(stopped_by)
    report.draw(last=True)


def restore_run(job: Job, algorithm: Algorithm) -> None:
    """Loads the weights, the optimisers and the random state of the run's newest checkpoint."""
    names = {name: each.parameter_names for name, each in optimizers_of(algorithm).items()}
    checkpoint = load_newest_checkpoint(job.folder, names)
    try:
        algorithm.policy.load_state_dict(checkpoint["policy"])
        algorithm.load_state_dict(checkpoint["algorithm"])
    except torch.OutOfMemoryError:
        raise
    except (KeyError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"{job.folder / CHECKPOINT} does not fit this policy and algorithm: {error}"
        ) from None
    torch.set_rng_state(checkpoint["random"])
    device = resolve_device(job.learner.device)
    if device.type == "cuda" and "cuda_random" in checkpoint:
        torch.cuda.set_rng_state(checkpoint["cuda_random"], device)


def _write(job: Job, algorithm: Algorithm, report: Report) -> None:
    report.flush()
    state = {
        "policy": algorithm.policy.state_dict(),
        "algorithm": algorithm.state_dict(),
        "report": report.state_dict(),
        "random": torch.get_rng_state(),
    }
    if (device := resolve_device(job.learner.device)).type == "cuda":
        state["cuda_random"] = torch.cuda.get_rng_state(device)
    # The policy comes first. A learner that finds a finished run's checkpoint exits at once, so a
    # crash between the two writes would otherwise leave an old policy for good.
    if report.latest:
        write_atomically(job.folder / POLICY, dump_policy(algorithm.policy))
    save_checkpoint(state, job.folder / CHECKPOINT, previous=job.folder / PREVIOUS_CHECKPOINT)


def _fault(job: Job, error: OSError) -> str:
    cause = why_unwritable(job.folder, error)
    return f"cannot save to {job.folder}, so any earlier checkpoint stands: {cause}"
