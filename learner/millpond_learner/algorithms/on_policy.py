"""What the built-in algorithms that learn from a path table share."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Evaluation, Policy, has_state
from millpond_core.policies.modes import as_when_acting, is_built_in, own_copy, without_dropout
from millpond_core.policies.normalize import RunningMoments
from millpond_learner import ranks
from millpond_learner.algorithms.base import Algorithm
from millpond_learner.fast_cpu.tower_operation import towers_as_operations
from millpond_learner.maths import losses
from millpond_learner.optimizer import Optimizer
from millpond_learner.settings import OnPolicySettings, PathParameters


class OnPolicyAlgorithm(Algorithm):
    """A policy-gradient algorithm, with one optimiser for the whole policy."""

    def __init__(self, policy: Policy, settings: OnPolicySettings, paths: PathParameters) -> None:
        super().__init__(policy, settings)
        self._paths = paths
        self._recurrent = has_state(policy.initial_state(1))
        if self._recurrent and not settings.takes_memory:
            raise ConfigError(
                f"{settings.algorithm} trains on single steps, so it cannot train "
                f'policy "{policy.settings.kind}", which has recurrent state; ppo can'
            )
        self._optimizer = Optimizer(policy, settings)  # Checkpoints know it by this name.
        self._keeps_statistics = not is_built_in(policy) and _has_own_buffers(policy)

    @contextmanager
    def _training_on(self, steps: Batch) -> Iterator[None]:
        """Surrounds the gradient steps of an update.

        A policy gradient compares the policy with the one that acted, so both must run in the same
        mode. Batch norm's statistics therefore move only afterwards, in one pass over `steps`.
        """
        towers = nullcontext() if self.settings.compile else towers_as_operations(self.policy)
        with as_when_acting(self.policy), towers:
            yield
        if self._keeps_statistics and steps.info.mask.numel() > 1:
            with torch.no_grad(), without_dropout(self.policy):
                self.policy.evaluate(own_copy(self.policy, steps))


def _has_own_buffers(policy: Policy) -> bool:
    """Tells whether a policy has buffers besides its normalisers', which only `observe` moves."""
    others = [each for each in policy.modules() if type(each) is not RunningMoments]
    return any(True for module in others for _ in module.buffers(recurse=False))


def standardized(advantage: Tensor, mask: Tensor, center: bool = True) -> Tensor:
    """Scales the advantages of all the ranks together, and with `center` shifts their mean to 0."""
    if ranks.count() == 1:
        scale = losses.standardized if center else losses.unit_scaled
        return scale(advantage, losses.loss_weights(mask))
    unmasked = advantage.where(mask, 0).double()
    count, *sums = ranks.summed(torch.stack([mask.sum(), unmasked.sum(), unmasked.square().sum()]))
    mean, mean_square = (each / count.clamp(min=1) for each in sums)
    shift = mean * center
    deviation = (mean_square - shift.square()).clamp(min=1e-16).sqrt()
    scaled: Tensor = (advantage - shift) * mask / deviation
    return scaled.to(advantage.dtype)


@torch.no_grad()
def divergences(evaluation: Evaluation, batch: Batch, loss_weight: Tensor) -> dict[str, Tensor]:
    """Returns the KL from the policy that acted, also for each part of a branching action."""
    log_prob, *_ = evaluation  # A user's policy may return a plain tuple.
    pairs = {"kl": (log_prob, batch["log_prob"])}
    if "log_prob_parts" in batch:
        for name, part in (getattr(evaluation, "log_prob_parts", None) or {}).items():
            pairs[f"kl_{name}"] = part, batch["log_prob_parts"][name]
    return {
        name: losses.approximate_kl(losses.log_ratio(new, old, batch.info.mask), loss_weight)
        for name, (new, old) in pairs.items()
    }
