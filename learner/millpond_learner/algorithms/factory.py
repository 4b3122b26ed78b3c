"""Makes a learner's network and algorithm, and gives each the inputs that it needs."""

from collections.abc import Callable

import torch

from millpond_core.data.batch import Batch
from millpond_core.data.seeding import seed_globals
from millpond_core.policies.base import Policy, make_policy
from millpond_core.policies.files.warm_start import start_from
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.run_folder import has_checkpoint
from millpond_learner.algorithms.base import Algorithm
from millpond_learner.algorithms.on_policy import OnPolicyAlgorithm
from millpond_learner.algorithms.world_model import dynamics_settings
from millpond_learner.settings import ALGORITHMS, Job, WorldModelSettings


def make_algorithm(
    job: Job, spaces: Spaces, device: torch.device, example: Callable[[], Batch]
) -> Algorithm:
    """Returns the job's algorithm, with a new network on `device` as its `policy`.

    Args:
        job: What the config says of this learner.
        spaces: The environment's spaces.
        device: Where to train.
        example: Waits for a batch of the learner's table. A world model takes its sizes from one.
    """
    network = job.policy
    if isinstance(job.learner, WorldModelSettings):
        network = dynamics_settings(job.learner, example())
    ALGORITHMS.load(job.learner.algorithm)  # Importing it must not use up the seeded numbers.
    seed_globals(job.run.seed)
    policy = make_policy(network, spaces)
    # This comes before the algorithm, which may copy the policy as its target network.
    source = None if has_checkpoint(job.folder) else job.start_from
    if source:
        start_from(policy, source)
    algorithm = algorithm_for(job, policy, device)
    if source:
        algorithm._let_fresh_critics_catch_up(job)
    else:
        algorithm._explore_at_random_at_first()
    return algorithm


def algorithm_for(job: Job, policy: Policy, device: torch.device) -> Algorithm:
    """Moves a policy to `device`, and returns the job's algorithm for it."""
    kind: type[Algorithm] = ALGORITHMS.load(job.learner.algorithm)
    policy.to(device)
    if issubclass(kind, OnPolicyAlgorithm):
        assert job.paths is not None  # The config has checked that the table is a path table.
        algorithm: Algorithm = kind(policy, job.learner, job.paths)  # type: ignore[arg-type]
    else:
        algorithm = kind(policy, job.learner)
    algorithm._choose_runner(job)
    return algorithm
