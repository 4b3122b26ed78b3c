"""IMPALA (Espeholt et al. 2018): an actor-critic step on each batch, corrected by V-trace."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from millpond_core.data.batch import Batch, real_steps
from millpond_core.data.tree import map_tree
from millpond_core.errors import MillpondError
from millpond_core.policies.base import Policy
from millpond_core.policies.modes import own_copy
from millpond_core.tensors.convert import rearranged
from millpond_learner.algorithms.on_policy import OnPolicyAlgorithm, divergences, standardized
from millpond_learner.maths import losses
from millpond_learner.maths.batches import single_steps
from millpond_learner.maths.vtrace import vtrace
from millpond_learner.settings import ImpalaSettings, PathParameters


class Impala(OnPolicyAlgorithm):
    Settings = ImpalaSettings
    settings: ImpalaSettings

    def sample_options(self) -> dict[str, Any]:
        # It asks for every field, because `ticks` and `censored` count where a table has them.
        return {"size": self.settings.batch_size, "length": self._paths.length}

    def update(self, batches: Iterator[Batch], progress: float) -> dict[str, float]:
        batch = next(batches)
        steps = single_steps(batch)
        with self._training_on(steps):
            return self._take_step(batch, steps, progress)

    def _take_step(self, batch: Batch, steps: Batch, progress: float) -> dict[str, float]:
        settings = self.settings
        loss_weight = losses.loss_weights(steps.info.mask)
        evaluation = self.policy.evaluate(own_copy(self.policy, steps))
        log_prob, entropies, value = evaluation
        if value is None:
            raise MillpondError("IMPALA needs a critic, but the policy's evaluate() gave no value")

        entropy = losses.mean(entropies, loss_weight)
        log_ratio = losses.log_ratio(log_prob.detach(), steps["log_prob"], steps.info.mask)
        ratio = log_ratio.exp() if settings.correction else torch.ones_like(log_ratio)
        returns, advantage = targets(
            self.policy, settings, self._paths, batch, values=value.detach(), ratios=ratio
        )
        if settings.normalize_advantage:
            advantage = standardized(advantage, steps.info.mask)

        policy_loss = losses.policy_gradient(log_prob, advantage, loss_weight)
        value_loss = losses.value_loss(value, returns, loss_weight)
        learning_rate = self._optimizer.schedule(progress)
        self._optimizer.step(
            policy_loss + settings.value_coef * value_loss - settings.entropy_coef * entropy,
            weight=steps.info.mask.sum(),
        )

        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        metrics |= divergences(evaluation, steps, loss_weight)
        numbers = torch.stack([*metrics.values()]).tolist()
        return dict(zip(metrics, numbers, strict=True)) | {"learning_rate": learning_rate}


@torch.no_grad()
def targets(
    policy: Policy,
    settings: ImpalaSettings,
    paths: PathParameters,
    batch: Batch,
    values: Tensor,
    ratios: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the value targets and advantages of [T, B] sequences, from the critic as it is now.

    `values`, `ratios` and the results have one number for each step of `single_steps(batch)`.
    """
    real = real_steps(batch)
    mask = batch.info.mask

    def padded(numbers: Tensor) -> Tensor:
        zeros: Tensor = batch["reward"].new_zeros(real.shape)
        return zeros.masked_scatter_(real, numbers.float())

    value = padded(values)
    # A path ends with its episode, with its sequence, and before a censored step.
    continues = mask.roll(-1, 0) & ~(batch["terminated"] | batch["truncated"])
    continues[-1] = False
    next_value = value.roll(-1, 0) * continues
    bootstraps = mask & ~continues & ~batch["terminated"]
    if bootstraps.any():
        final_obs = map_tree(partial(rearranged, lambda leaf: leaf[bootstraps]), batch["next_obs"])
        next_value[bootstraps] = policy.value(final_obs, {}).float()

    ticks = batch.get("ticks", 1)
    error = (batch["reward"] + paths.gamma**ticks * next_value - value) * mask
    carry = (paths.gamma * paths.lam) ** ticks * continues
    correction, advantage = vtrace(padded(ratios), error, carry, settings.rho_max, settings.c_max)
    return (value + correction)[real], advantage[real]
