"""Proximal policy optimisation (Schulman et al. 2017)."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.errors import MillpondError
from millpond_core.policies.base import Evaluation, Policy
from millpond_core.policies.compiling import compiled
from millpond_core.policies.modes import own_copy
from millpond_learner import ranks
from millpond_learner.algorithms.on_policy import OnPolicyAlgorithm, divergences, standardized
from millpond_learner.fast_cpu import ppo as fast_ppo
from millpond_learner.fast_cpu import ppo_terms
from millpond_learner.fast_cpu.ppo_terms import KnownLoss
from millpond_learner.maths import losses
from millpond_learner.maths.batches import minibatches, rows_of, with_advantage
from millpond_learner.settings import PathParameters, PPOSettings

# With `desired_kl`, moves are measured from the policy as the update found it, not from the one
# that acted. Otherwise lag alone would lower the learning rate, and use up the room of
# `value_clip`.
_LOG_PROB_BEFORE = "log_prob_before_the_update"


class PPO(OnPolicyAlgorithm):
    Settings = PPOSettings
    settings: PPOSettings

    def __init__(self, policy: Policy, settings: PPOSettings, paths: PathParameters) -> None:
        super().__init__(policy, settings, paths)
        self._skips_autograd = fast_ppo.fits(policy) and not settings.compile
        self._loss = compiled(ppo_loss) if settings.compile else ppo_loss

    def sample_options(self) -> dict[str, Any]:
        return {
            "size": self.settings.batch_size,
            "fields": [*self.policy.reads, "log_prob", "value"],
            "length": self._paths.length if self._recurrent else None,
        }

    def update(self, batches: Iterator[Batch], progress: float) -> dict[str, float]:
        settings = self.settings
        batch = next(batches)
        if settings.normalize_advantage:
            batch = with_advantage(batch, standardized(batch.info.advantage, batch.info.mask))
        self._optimizer.schedule(progress)

        with self._training_on(batch):
            history = self._take_steps(batch)
        means = {
            name: float(sum(metrics[name] for metrics in history)) / len(history)
            for name in history[0]
        }
        return means | {
            "learning_rate": self._optimizer.learning_rate,
            "gradient_steps": len(history),
        }

    def _take_steps(self, batch: Batch) -> list[dict[str, Any]]:
        """Takes a step on each minibatch, up to the KL limit. Returns each step's metrics."""
        target_kl = self.settings.target_kl
        history: list[dict[str, Any]] = []
        for loss, metrics, steps in self._minibatch_losses(batch):
            # Lag alone can put a batch past the limit, so the first step is always taken.
            if history and target_kl and ranks.weighted_mean(metrics["kl"], steps) > target_kl:
                break
            if self.settings.desired_kl is not None:
                moved = ranks.weighted_mean(metrics["update_kl"], steps)
                self._optimizer.adapt(moved, self.settings.desired_kl)
            if isinstance(loss, Tensor):
                self._optimizer.step(loss, steps)
            elif isinstance(loss, KnownLoss):
                self._optimizer.step_from_output_grads(loss, steps)
            else:
                self._optimizer.step_from_buffers(loss, steps)
            history.append(metrics)
        return history

    def _minibatch_losses(
        self, batch: Batch
    ) -> Iterator[tuple[Tensor | KnownLoss | float, dict[str, Any], Any]]:
        """Yields the loss, the metrics and the unmasked steps of each minibatch of each epoch.

        A loss is a plain number where its gradients are in the optimiser's buffers already.
        """
        if self._skips_autograd:
            buffers = self._optimizer.gradient_buffers()
            yield from fast_ppo.minibatch_losses(self.policy, batch, self.settings, buffers)
            return
        if self.settings.desired_kl is not None:
            with torch.no_grad():
                log_prob, _, value = self.policy.evaluate(own_copy(self.policy, batch))
            value = batch["value"] if value is None else value  # `ppo_loss` refuses that policy.
            batch = Batch({**batch, _LOG_PROB_BEFORE: log_prob, "value": value}, batch.info)
        if not self.settings.compile and ppo_terms.is_plain_batch(batch):
            yield from self._losses_by_hand(batch)
            return
        for minibatch, part in self._minibatches(batch):
            steps = minibatch.info.mask.sum() if part.has_share else 0
            shown = own_copy(self.policy, minibatch)
            yield *self._loss(self.policy, shown, minibatch, self.settings), steps

    def _losses_by_hand(
        self, batch: Batch
    ) -> Iterator[tuple[Tensor | KnownLoss, dict[str, Any], int]]:
        """Works out `ppo_loss`, and its gradient in the policy's outputs, without autograd.

        Outputs that are not plain float32 tensors are left to autograd after all.
        """
        before = batch.get(_LOG_PROB_BEFORE, batch["log_prob"])
        recorded = ppo_terms.RecordedBatch(batch, before, batch["value"])
        for minibatch, part in self._minibatches(batch):
            evaluation = self.policy.evaluate(minibatch)  # It may change the minibatch in place.
            picked, steps = recorded.pick(part)
            if ppo_terms.are_plain_outputs(outputs := tuple(evaluation), minibatch.info.mask.shape):
                yield *ppo_terms.loss_of(outputs, picked, self.settings), steps
            else:
                unchanged = rows_of(batch, torch.from_numpy(part.rows))
                yield *_loss_of(evaluation, unchanged, self.settings), steps

    def _minibatches(self, batch: Batch) -> Iterator[tuple[Batch, ranks.Part]]:
        for _ in range(self.settings.epochs):
            yield from minibatches(batch, self.settings.minibatch_size)


def ppo_loss(
    policy: Policy, shown: Batch, batch: Batch, settings: PPOSettings
) -> tuple[Tensor, dict[str, Any]]:
    """Returns the loss of one minibatch, and its metrics. `shown` is the policy's own copy."""
    return _loss_of(policy.evaluate(shown), batch, settings)


def _loss_of(
    evaluation: Evaluation, batch: Batch, settings: PPOSettings
) -> tuple[Tensor, dict[str, Any]]:
    info = batch.info
    loss_weight = losses.loss_weights(info.mask)
    log_prob, entropies, value = evaluation
    if value is None:
        raise MillpondError("PPO needs a critic, but the policy's evaluate() gave no value")

    log_ratio = losses.log_ratio(log_prob, batch["log_prob"], info.mask)
    policy_loss = losses.clipped_surrogate(log_ratio, info.advantage, loss_weight, settings.clip)
    if settings.value_clip is None:
        value_loss = losses.value_loss(value, info.returns, loss_weight)
    else:
        value_loss = losses.clipped_value_loss(
            value, batch["value"], info.returns, loss_weight, settings.value_clip
        )
    loss = policy_loss + settings.value_coef * value_loss
    entropy = losses.mean(entropies, loss_weight)
    if settings.entropy_coef:
        loss = loss - settings.entropy_coef * entropy
    metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    if _LOG_PROB_BEFORE in batch:
        moved = losses.log_ratio(log_prob.detach(), batch[_LOG_PROB_BEFORE], info.mask)
        metrics["update_kl"] = losses.approximate_kl(moved, loss_weight)
    metrics = {name: each.detach() for name, each in metrics.items()}
    return loss, metrics | divergences(evaluation, batch, loss_weight)
