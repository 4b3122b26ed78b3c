"""REINFORCE (Williams 1992) on whole episodes. A policy that has a critic uses it as baseline."""

from collections.abc import Iterator
from typing import Any

from millpond_core.data.batch import Batch
from millpond_core.policies.modes import own_copy
from millpond_learner import ranks
from millpond_learner.algorithms.on_policy import OnPolicyAlgorithm, standardized
from millpond_learner.maths import losses
from millpond_learner.maths.batches import joined
from millpond_learner.settings import ReinforceSettings


class Reinforce(OnPolicyAlgorithm):
    Settings = ReinforceSettings
    settings: ReinforceSettings

    def sample_options(self) -> dict[str, Any]:
        # A fixed size would split episodes, and leave their ends to go stale.
        return {"size": None, "fields": list(self.policy.reads)}

    def update(self, batches: Iterator[Batch], progress: float) -> dict[str, float]:
        parts = [next(batches)]
        while ranks.total(sum(len(part.info.mask) for part in parts)) < self.settings.batch_size:
            parts.append(next(batches))
        batch = joined(parts)
        with self._training_on(batch):
            return self._take_steps(batch, progress)

    def _take_steps(self, batch: Batch, progress: float) -> dict[str, float]:
        settings = self.settings
        loss_weight = losses.loss_weights(batch.info.mask)
        steps = batch.info.mask.sum()
        metrics = {"learning_rate": self._optimizer.schedule(progress)}

        log_prob, entropies, value = self.policy.evaluate(own_copy(self.policy, batch))
        has_critic = value is not None
        advantage = batch.info.advantage
        if settings.normalize_advantage:
            # With no critic, subtracting the mean would be a baseline of its own.
            advantage = standardized(advantage, batch.info.mask, center=has_critic)
        policy_loss = losses.policy_gradient(log_prob, advantage, loss_weight)
        entropy = losses.mean(entropies, loss_weight)
        self._optimizer.step(policy_loss - settings.entropy_coef * entropy, steps)
        metrics |= {"policy_loss": policy_loss.item(), "entropy": entropy.item()}
        if not has_critic:
            return metrics

        for _ in range(settings.value_steps):
            _, _, value = self.policy.evaluate(own_copy(self.policy, batch))
            assert value is not None
            value_loss = losses.value_loss(value, batch.info.returns, loss_weight)
            self._optimizer.step(settings.value_coef * value_loss, steps)
            metrics["value_loss"] = value_loss.item()
        return metrics
