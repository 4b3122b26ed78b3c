"""Proximal policy optimisation (Schulman et al. 2017)."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.errors import MillpondError
from millpond_core.policies.base import Policy
from millpond_core.policies.networks.modes import own_copy
from millpond_learner import ranks
from millpond_learner.algorithms.gradient import Minibatches, loss_and_metrics, needed_metric
from millpond_learner.algorithms.on_policy import OnPolicyAlgorithm, divergences
from millpond_learner.algorithms.outcomes import Metrics
from millpond_learner.maths import losses
from millpond_learner.maths.batches import shuffled_minibatches, with_advantage
from millpond_learner.settings import PathParameters, PPOSettings

# With `desired_kl`, moves are measured from the policy as the update found it, not from the one
# that acted. Otherwise lag alone would lower the learning rate, and use up the room of
# `value_clip`.
_LOG_PROB_BEFORE = "log_prob_before_the_update"
_WAS_TAKEN = "step_was_taken"


class PPO(OnPolicyAlgorithm):
    """Proximal policy optimisation. To change its loss, subclass it and override `loss`.

    Args:
        policy: The policy to train, already on the learner's device.
        settings: The learner's section of the config, as an instance of `Settings`.
        paths: The `gamma` and `lam` of its table, and the `length` of a sequence.
    """

    Settings = PPOSettings
    settings: PPOSettings
    static = True
    _compiled_methods = ("loss",)

    def __init__(self, policy: Policy, settings: PPOSettings, paths: PathParameters) -> None:
        super().__init__(policy, settings, paths)
        # These say how the update stands, for `target_kl`.
        self._has_started = torch.zeros((), dtype=torch.bool, device=self._runner.device)
        self._has_stopped = torch.zeros_like(self._has_started)

    def sample_options(self) -> dict[str, Any]:
        return {
            "size": self.settings.batch_size,
            "fields": [*self.policy.reads, "log_prob", "value"],
            "length": self._paths.length if self._is_recurrent else None,
        }

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Returns the loss of one minibatch, and its metrics.

        Args:
            batch: [N, ...] steps, or [T, B, ...] sequences for a policy with memory. The advantages
                are standardised already. A short minibatch is filled up with masked steps.

        Returns:
            `(loss, metrics)`. Pass the metrics on, since `target_kl` and `desired_kl` need theirs.
        """
        settings = self.settings
        info = batch.info
        loss_weight = losses.loss_weights(info.mask)
        evaluation = self.policy.evaluate(own_copy(batch))
        log_prob, entropies, value = evaluation
        if value is None:
            raise MillpondError("PPO needs a critic, but the policy's evaluate() gave no value")

        log_ratio = losses.log_ratio(log_prob, batch["log_prob"], info.mask)
        policy_loss = losses.clipped_surrogate(
            log_ratio, info.advantage, loss_weight, settings.clip
        )
        if settings.value_clip is None:
            value_loss = losses.value_loss(value, info.returns, loss_weight)
        else:
            value_loss = losses.clipped_value_loss(
                value, batch["value"], info.returns, loss_weight, settings.value_clip
            )
        entropy = losses.mean(entropies, loss_weight)
        loss = policy_loss + self.scheduled["value_coef"] * value_loss
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        if _LOG_PROB_BEFORE in batch:
            moved = losses.log_ratio(log_prob.detach(), batch[_LOG_PROB_BEFORE], info.mask)
            metrics["update_kl"] = losses.approximate_kl(moved, loss_weight)
        metrics |= divergences(evaluation, batch, loss_weight)
        return self._with_entropy_bonus(loss, entropy), metrics

    def step(self, batch: Batch) -> Metrics:
        """Takes a step on one minibatch, unless the update has passed `target_kl`."""
        settings = self.settings
        loss, metrics = loss_and_metrics(self.loss(batch))
        steps = batch.info.mask.sum()
        goes_on = None
        if settings.target_kl is not None:
            is_too_far = _over_all_ranks(metrics, "kl", steps) > settings.target_kl
            # Lag alone can put a batch past the limit, so the first step is always taken.
            self._has_stopped.logical_or_(is_too_far & self._has_started)
            self._has_started.fill_(True)
            goes_on = ~self._has_stopped
            metrics = metrics | {_WAS_TAKEN: goes_on}
        if settings.desired_kl is not None:
            moved = _over_all_ranks(metrics, "update_kl", steps)
            if goes_on is not None:
                moved = moved.where(goes_on, settings.desired_kl)  # That leaves the rate as it is.
            self.optimizer.adapt(moved, settings.desired_kl)
        self.optimizer.step(loss, steps, only_if=goes_on)
        return metrics

    @torch.no_grad()
    def _prepare(self, batch: Batch) -> tuple[Batch, Minibatches]:
        settings = self.settings
        mask = batch.info.mask
        if settings.normalize_advantage:
            batch = with_advantage(batch, losses.standardized(batch.info.advantage, mask))
        if settings.desired_kl is not None:
            log_prob, _, value = self.policy.evaluate(own_copy(batch))
            value = batch["value"] if value is None else value  # `loss` refuses that policy.
            batch = Batch({**batch, _LOG_PROB_BEFORE: log_prob, "value": value}, batch.info)
        self._has_started.zero_()
        self._has_stopped.zero_()
        rows = shuffled_minibatches(mask, settings.minibatch_size, settings.epochs)
        return batch, self._until_stopped(rows)

    def _until_stopped(self, minibatches: Tensor) -> Iterator[Tensor]:
        """Leaves out the steps after a stop, which change nothing, unless asking would wait."""
        for rows in minibatches.unbind():
            if self._has_stopped.is_cpu and self._has_stopped:
                return
            yield rows

    def _summary(self, history: list[dict[str, float]], learning_rate: float) -> dict[str, float]:
        taken = [metrics for metrics in history if metrics.pop(_WAS_TAKEN, True)]
        return super()._summary(taken, learning_rate) | {"gradient_steps": len(taken)}

    def _steps_per_batch(self) -> int:
        settings = self.settings
        return settings.epochs * math.ceil(settings.batch_size / settings.minibatch_size)


def _over_all_ranks(metrics: Metrics, name: str, steps: Tensor) -> Tensor:
    metric = needed_metric(metrics, name, "target_kl or desired_kl")
    return ranks.weighted_means([metric], steps)[0]
