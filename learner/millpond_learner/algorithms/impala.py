"""IMPALA (Espeholt et al. 2018): an actor-critic step on each batch, corrected by V-trace."""

from typing import Any

import torch
from torch import Tensor

from millpond_core.data.batch import Batch, real_steps
from millpond_core.errors import MillpondError
from millpond_core.policies.base import Policy
from millpond_core.policies.networks.modes import own_copy
from millpond_core.tensors.convert import filled_steps, where_lanes
from millpond_learner.algorithms.on_policy import OnPolicyAlgorithm, divergences
from millpond_learner.algorithms.outcomes import Metrics
from millpond_learner.maths import losses
from millpond_learner.maths.batches import flattened
from millpond_learner.maths.vtrace import vtrace
from millpond_learner.settings import ImpalaSettings, PathParameters


class IMPALA(OnPolicyAlgorithm):
    """An actor-critic with V-trace. To change its loss, subclass it and override `loss`."""

    Settings = ImpalaSettings
    settings: ImpalaSettings
    static = True

    def sample_options(self) -> dict[str, Any]:
        # It asks for every field, because `ticks` and `censored` count where a table has them.
        return {"size": self.settings.batch_size, "length": self._paths.length}

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Returns the loss of a batch of padded [T, B, ...] sequences, and its metrics."""
        settings = self.settings
        steps = Batch(filled_steps(batch, real_steps(batch)), flattened(batch).info)
        loss_weight = losses.loss_weights(steps.info.mask)
        evaluation = self.policy.evaluate(own_copy(steps))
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
            advantage = losses.standardized(advantage, steps.info.mask)

        policy_loss = losses.policy_gradient(log_prob, advantage, loss_weight)
        value_loss = losses.value_loss(value, returns, loss_weight)
        loss = policy_loss + self.scheduled["value_coef"] * value_loss
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        metrics |= divergences(evaluation, steps, loss_weight)
        return self._with_entropy_bonus(loss, entropy), metrics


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

    `values`, `ratios` and the results are flat, [T * B], and so have a place for padding too.
    """
    mask = batch.info.mask
    value, ratio = (each.float().reshape(mask.shape) for each in (values, ratios))
    # A path ends with its episode, with its sequence, and before a censored step.
    has_a_next_step = torch.cat([mask[1:], torch.zeros_like(mask[:1])])
    continues = has_a_next_step & ~(batch["terminated"] | batch["truncated"])
    bootstraps = mask & ~continues & ~batch["terminated"]
    # The observation after a terminal step may hold anything, so the critic is not shown it.
    stand_ins = filled_steps(batch["obs"], real_steps(batch))
    final_obs = where_lanes(bootstraps.flatten(), flattened(batch)["next_obs"], stand_ins)
    final_value = policy.value(final_obs, {}).float().reshape(mask.shape)
    next_value = final_value.where(bootstraps, value.roll(-1, 0) * continues)

    ticks = batch.get("ticks", 1)
    error = (batch["reward"] + paths.gamma**ticks * next_value - value) * mask
    carry = (paths.gamma * paths.lam) ** ticks * continues
    correction, advantage = vtrace(ratio, error, carry, settings.rho_max, settings.c_max)
    return (value + correction).flatten(), advantage.flatten()
