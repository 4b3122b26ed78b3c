"""REINFORCE (Williams 1992) on whole episodes. A policy that has a critic uses it as baseline."""

from collections.abc import Iterator
from typing import Any

from millpond_core.batch import Batch
from millpond_learner import losses
from millpond_learner.batches import joined
from millpond_learner.gradient_algorithm import GradientAlgorithm
from millpond_learner.settings import ReinforceSettings


class Reinforce(GradientAlgorithm):
    Settings = ReinforceSettings
    settings: ReinforceSettings

    def sample_options(self) -> dict[str, Any]:
        # A fixed size would split episodes, and leave their ends to go stale.
        return {"size": None, "fields": list(self.policy.reads)}

    def update(self, batches: Iterator[Batch], progress: float) -> dict[str, float]:
        settings = self.settings
        parts = [next(batches)]
        while sum(len(part.info.mask) for part in parts) < settings.batch_size:
            parts.append(next(batches))
        batch = joined(parts)
        weight, returns = batch.info.advantage, batch.info.returns
        share = losses.shares(batch.info.mask)
        figures = {"learning_rate": self._optimizer.schedule(progress)}

        log_prob, entropies, value = self.policy.evaluate(batch)
        if settings.normalize_advantage:
            # Subtracting the mean would be a baseline of its own.
            weight = (losses.unit_scaled if value is None else losses.standardized)(weight, share)
        policy_loss = losses.policy_gradient(log_prob, weight, share)
        entropy = losses.mean(entropies, share)
        self._optimizer.step(policy_loss - settings.entropy_coef * entropy)
        figures |= {"policy_loss": policy_loss.item(), "entropy": entropy.item()}

        for _ in range(0 if value is None else settings.value_steps):
            value = self.policy.evaluate(batch).value
            assert value is not None
            value_loss = losses.value_loss(value, returns, share)
            self._optimizer.step(settings.value_coef * value_loss)
            figures["value_loss"] = value_loss.item()
        return figures
