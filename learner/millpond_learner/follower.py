"""The ranks after the first. They need no folder: rank 0 tells them where the run stands."""

import logging
import uuid
from typing import Any

from millpond_core.client.run import RunClient
from millpond_core.data.seeding import seed_globals
from millpond_core.errors import ConfigError
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import POLICIES
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.tensors.convert import resolve_device
from millpond_learner import ranks
from millpond_learner.algorithms.base import Algorithm
from millpond_learner.algorithms.factory import algorithm_for
from millpond_learner.algorithms.guard import Guard
from millpond_learner.batches.feeding import open_batches
from millpond_learner.settings import Job
from millpond_learner.updates import Updater, sample_options

log = logging.getLogger("millpond")

_MAY_DIFFER = ("device", "threads")


def start_followers(job: Job, algorithm: Algorithm, updates_so_far: int) -> str:
    """Gives the other ranks the state of rank 0, and returns the name of their samplers' group."""
    group = f"{job.name[:50]}-{uuid.uuid4()}"
    if ranks.count() > 1:
        policy = algorithm.policy
        start = {
            "group": group,
            "learner": _shared_settings(job),
            "spaces": Spaces(policy.observation_space, policy.action_space).to_json(),
            "network": policy.settings.to_section(),
            "policy": policy.state_dict(),
            "algorithm": algorithm.state_dict(),
            "updates": updates_so_far,
        }
        ranks.handed_out([start] * ranks.count())
    return group


def dismiss_followers() -> None:
    """Takes the place of `start_followers` where there is nothing to train."""
    ranks.handed_out([None] * ranks.count())


def follow(client: RunClient, job: Job) -> None:
    """Trains in step with rank 0, until that stops."""
    start = ranks.handed_out(None)
    if start is None:
        return
    for key, value in _shared_settings(job).items():
        if value != (of_the_first := start["learner"].get(key)):
            raise ConfigError(
                f"learners.{job.name}.{key} is {value} on rank {ranks.own()} and {of_the_first} on "
                "rank 0: give every rank the same config"
            )
    device = resolve_device(job.learner.device)
    network = POLICIES.parse(start["network"], "policy")
    policy = make_policy(network, Spaces.from_json(start["spaces"]))
    policy.load_state_dict(start["policy"])
    algorithm = algorithm_for(job, policy, device)
    algorithm.load_state_dict(start["algorithm"])
    # Each rank draws noise of its own, and other noise after each restart.
    seed_globals(hash((job.run.seed, ranks.own(), start["updates"])) % 2**63)

    options = sample_options(algorithm, job)
    with open_batches(client, job, options, device, start["group"]) as sampler:
        updater = Updater(client, job, algorithm, Guard(algorithm), sampler, {})
        log.info("training as rank %d of %d, on %s", ranks.own(), ranks.count(), device)
        updater.follow()


def _shared_settings(job: Job) -> dict[str, Any]:
    return {key: each for key, each in job.learner.to_section().items() if key not in _MAY_DIFFER}
