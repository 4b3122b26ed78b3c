"""Proximal policy optimisation (Schulman et al. 2017)."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from millpond_core.batch import Batch
from millpond_core.errors import MillpondError
from millpond_core.policies.base import Policy
from millpond_learner import direct_ppo, losses
from millpond_learner.batches import minibatches, with_advantage
from millpond_learner.gradient_algorithm import GradientAlgorithm
from millpond_learner.settings import PPOSettings


class PPO(GradientAlgorithm):
    Settings = PPOSettings
    settings: PPOSettings

    def __init__(self, policy: Policy, settings: PPOSettings) -> None:
        super().__init__(policy, settings)
        self._direct = direct_ppo.fits(policy)

    def sample_options(self) -> dict[str, Any]:
        fields = [*self.policy.reads, "log_prob", "value"]
        length = self.settings._paths.length if self._recurrent else None
        return {"size": self.settings.batch_size, "fields": fields, "length": length}

    def update(self, batches: Iterator[Batch], progress: float) -> dict[str, float]:
        settings = self.settings
        batch = next(batches)
        if settings.normalize_advantage:
            share = losses.shares(batch.info.mask)
            batch = with_advantage(batch, losses.standardized(batch.info.advantage, share))
        rate = self._optimizer.schedule(progress)
        steps = self._gradient_steps(batch)
        if self._direct:
            steps = direct_ppo.gradient_steps(self.policy, batch, settings, self._optimizer)
        history: list[dict[str, Any]] = []
        for figures, step in steps:
            # Lag alone can put a batch past the limit, so the first step is always taken.
            if history and settings.target_kl is not None and figures["kl"] > settings.target_kl:
                break
            step()
            history.append(figures)
        means = {
            name: float(sum(each[name] for each in history)) / len(history) for name in figures
        }
        return means | {"learning_rate": rate, "gradient_steps": len(history)}

    def _gradient_steps(self, batch: Batch) -> Iterator[tuple[dict[str, Any], Callable[[], None]]]:
        """For each minibatch, its figures and the step that it would take."""
        for _ in range(self.settings.epochs):
            for minibatch in minibatches(batch, self.settings.minibatch_size):
                loss, figures = self._loss(minibatch)
                detached = {name: figure.detach() for name, figure in figures.items()}
                yield detached, partial(self._optimizer.step, loss)

    def _loss(self, batch: Batch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        settings, info, share = self.settings, batch.info, losses.shares(batch.info.mask)
        evaluation = self.policy.evaluate(batch)
        log_prob, entropies, value = evaluation
        if value is None:
            raise MillpondError("PPO needs a critic, but the policy's evaluate() gave no value")
        log_ratio = losses.log_ratio(log_prob, batch["log_prob"], info.mask)
        policy_loss = losses.clipped_surrogate(log_ratio, info.advantage, share, settings.clip)
        if settings.value_clip is None:
            value_loss = losses.value_loss(value, info.returns, share)
        else:
            value_loss = losses.clipped_value_loss(
                value, batch["value"], info.returns, share, settings.value_clip
            )
        loss = policy_loss + settings.value_coef * value_loss
        entropy = losses.mean(entropies, share)
        if settings.entropy_coef:
            loss = loss - settings.entropy_coef * entropy
        figures = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        return loss, figures | self._divergences(evaluation, batch, share)
