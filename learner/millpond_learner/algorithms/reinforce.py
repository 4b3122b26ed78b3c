"""REINFORCE (Williams 1992) on whole episodes. A policy that has a critic uses it as baseline."""

from typing import Any

from millpond_core.data.batch import Batch
from millpond_core.policies.networks.modes import own_copy
from millpond_learner import ranks
from millpond_learner.algorithms.base import Batches
from millpond_learner.algorithms.on_policy import OnPolicyAlgorithm
from millpond_learner.maths import losses
from millpond_learner.maths.batches import joined
from millpond_learner.settings import ReinforceSettings


class Reinforce(OnPolicyAlgorithm):
    Settings = ReinforceSettings
    settings: ReinforceSettings
    _why_never_recorded = "REINFORCE's batches vary in size"

    def sample_options(self) -> dict[str, Any]:
        # A fixed size would split episodes, and leave their ends to go stale.
        return {"size": None, "fields": list(self.policy.reads)}

    def update(self, batches: Batches, progress: float) -> dict[str, float]:
        parts = [next(batches)]
        while ranks.total(sum(len(part.info.mask) for part in parts)) < self.settings.batch_size:
            parts.append(next(batches))
        batch = joined(parts)
        self._schedule(progress)
        with self._training_on(batch):
            return self._train_on(batch)

    def _train_on(self, batch: Batch) -> dict[str, float]:
        settings = self.settings
        loss_weight = losses.loss_weights(batch.info.mask)
        steps = batch.info.mask.sum()
        metrics = {"learning_rate": self.optimizer.learning_rate.item()}

        log_prob, entropies, value = self.policy.evaluate(own_copy(batch))
        has_critic = value is not None
        advantage = batch.info.advantage
        if settings.normalize_advantage:
            # With no critic, subtracting the mean would be a baseline of its own.
            advantage = losses.standardized(advantage, batch.info.mask, center=has_critic)
        policy_loss = losses.policy_gradient(log_prob, advantage, loss_weight)
        entropy = losses.mean(entropies, loss_weight)
        self.optimizer.step(self._with_entropy_bonus(policy_loss, entropy), steps)
        metrics |= {"policy_loss": policy_loss.item(), "entropy": entropy.item()}
        if not has_critic:
            return metrics

        for _ in range(settings.value_steps):
            _, _, value = self.policy.evaluate(own_copy(batch))
            assert value is not None
            value_loss = losses.value_loss(value, batch.info.returns, loss_weight)
            self.optimizer.step(self.scheduled["value_coef"] * value_loss, steps)
            metrics["value_loss"] = value_loss.item()
        return metrics
