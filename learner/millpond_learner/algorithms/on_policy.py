"""What the built-in algorithms that learn from a path table share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Evaluation, Policy
from millpond_core.policies.builtin.actor_critic import ActorCritic
from millpond_core.policies.networks.modes import (
    as_when_acting,
    own_copy,
    own_statistics,
    without_dropout,
)
from millpond_learner.algorithms.base import Batches
from millpond_learner.algorithms.gradient import GradientAlgorithm, Minibatches
from millpond_learner.algorithms.outcomes import OutcomeCollector
from millpond_learner.maths import losses
from millpond_learner.maths.batches import single_steps
from millpond_learner.settings import Job, OnPolicySettings, PathParameters

_UPDATES_TO_CATCH_UP = 10


class OnPolicyAlgorithm(GradientAlgorithm):
    """A policy-gradient algorithm, with one optimiser for the whole policy."""

    def __init__(self, policy: Policy, settings: OnPolicySettings, paths: PathParameters) -> None:
        super().__init__(policy, settings)
        self._paths = paths
        if self._is_recurrent and not settings.takes_memory:
            raise ConfigError(
                f"{settings.algorithm} trains on single steps, so it cannot train "
                f'policy "{policy.settings.kind}", which has recurrent state; ppo can'
            )
        self._keeps_statistics = bool(own_statistics(policy))

    def _take_steps(self, batches: Batches, outcomes: OutcomeCollector) -> None:
        batch = next(batches)
        with self._training_on(batch):
            outcomes.add(self._steps_on(*self._prepare(batch)))

    def _prepare(self, batch: Batch) -> tuple[Batch, Minibatches]:
        """Returns the batch as the gradient steps are to get it, and the rows of each step."""
        return batch, [None]

    @contextmanager
    def _training_on(self, batch: Batch) -> Iterator[None]:
        """Surrounds the gradient steps of an update.

        A policy gradient compares the policy with the one that acted, so both must run in the same
        mode. Batch norm's statistics therefore move only afterwards, in one pass over the batch.
        """
        with as_when_acting(self.policy):
            yield
        if self._keeps_statistics:
            steps = batch if self._is_recurrent else single_steps(batch)
            if steps.info.mask.numel() > 1:
                with torch.no_grad(), without_dropout(self.policy):
                    self.policy.evaluate(own_copy(steps))

    def _let_fresh_critics_catch_up(self, job: Job) -> None:
        policy = self.policy
        if isinstance(policy, ActorCritic) and policy.has_untrained_critic(policy.state_dict()):
            needed = _UPDATES_TO_CATCH_UP * self._steps_per_batch()
            self.optimizer.hold(self._steps_to_hold(job, needed), but=policy.critic_parameters())

    def _with_entropy_bonus(self, loss: Tensor, entropy: Tensor) -> Tensor:
        if not self.settings.entropy_coef:
            return loss  # The entropy then needs no gradient.
        return loss - self.scheduled["entropy_coef"] * entropy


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
