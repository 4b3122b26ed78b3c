"""IMPALA (Espeholt et al. 2018): an actor-critic step on each batch, corrected by V-trace."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from millpond_core.batch import Batch, real_steps
from millpond_core.errors import MillpondError
from millpond_core.policies.base import Policy
from millpond_core.tree import map_tree
from millpond_learner import losses
from millpond_learner.batches import single_steps
from millpond_learner.gradient_algorithm import GradientAlgorithm
from millpond_learner.settings import ImpalaSettings
from millpond_learner.vtrace import vtrace


class Impala(GradientAlgorithm):
    Settings = ImpalaSettings
    settings: ImpalaSettings

    def sample_options(self) -> dict[str, Any]:
        # Every field, since `ticks` and `censored` count where a table has them.
        return {"size": self.settings.batch_size, "length": self.settings._paths.length}

    def update(self, batches: Iterator[Batch], progress: float) -> dict[str, float]:
        settings = self.settings
        batch = next(batches)
        steps = single_steps(batch)
        share = losses.shares(steps.info.mask)
        evaluation = self.policy.evaluate(steps)
        log_prob, entropies, value = evaluation
        if value is None:
            raise MillpondError("IMPALA needs a critic, but the policy's evaluate() gave no value")
        entropy = losses.mean(entropies, share)
        log_ratio = losses.log_ratio(log_prob.detach(), steps["log_prob"], steps.info.mask)
        ratio = log_ratio.exp() if settings.correction else torch.ones_like(log_ratio)
        returns, advantage = targets(self.policy, settings, batch, value.detach(), ratio)
        if settings.normalize_advantage:
            advantage = losses.standardized(advantage, share)

        policy_loss = losses.policy_gradient(log_prob, advantage, share)
        value_loss = losses.value_loss(value, returns, share)
        rate = self._optimizer.schedule(progress)
        self._optimizer.step(
            policy_loss + settings.value_coef * value_loss - settings.entropy_coef * entropy
        )
        figures = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        figures |= self._divergences(evaluation, steps, share)
        numbers = torch.stack([*figures.values()]).tolist()
        return dict(zip(figures, numbers, strict=True)) | {"learning_rate": rate}


@torch.no_grad()
def targets(
    policy: Policy, settings: ImpalaSettings, batch: Batch, values: Tensor, ratios: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns and advantages of a batch of sequences, from the critic as it is now.

    `values`, `ratios` and the results have a row for each of `single_steps(batch)`.
    """
    real, mask = real_steps(batch), batch.info.mask
    value, ratio = (
        batch["reward"].new_zeros(real.shape).masked_scatter_(real, each.float())
        for each in (values, ratios)
    )
    # A path ends with its episode, with its sequence, and before a censored step.
    goes_on = mask.roll(-1, 0) & ~(batch["terminated"] | batch["truncated"])
    goes_on[-1] = False
    next_value = value.roll(-1, 0) * goes_on
    if (cut := mask & ~goes_on & ~batch["terminated"]).any():
        final_obs = map_tree(lambda leaf: leaf[cut], batch["next_obs"])
        next_value[cut] = policy.value(final_obs, {}).float()

    ticks, paths = batch.get("ticks", 1), settings._paths
    error = (batch["reward"] + paths.gamma**ticks * next_value - value) * mask
    carry = (paths.gamma * paths.lam) ** ticks * goes_on
    correction, advantage = vtrace(ratio, error, carry, settings.rho_max, settings.c_max)
    return (value + correction)[real], advantage[real]
