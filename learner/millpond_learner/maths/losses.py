"""Losses as pure functions.

All the tensors of one call have the same shape, with one number for each step. `loss_weight` comes
from `loss_weights(mask)`, and makes each result a mean over the unmasked steps.
"""

import torch
from torch import Tensor

from millpond_core.errors import MillpondError
from millpond_learner import ranks


def loss_weights(mask: Tensor) -> Tensor:
    """Returns each step's weight in a mean over unmasked steps. All are 0 if all are masked."""
    return mask / mask.sum().clamp(min=1)


def mean(values: Tensor, loss_weight: Tensor) -> Tensor:
    """Returns the weighted mean, and refuses values that would broadcast into a wrong one."""
    if values.shape != loss_weight.shape:
        raise MillpondError(
            f"a policy must give one number a step, {list(loss_weight.shape)}, but what it gave "
            f"led to {list(values.shape)}"
        )
    return values.to(loss_weight.dtype).flatten().dot(loss_weight.flatten())


def log_ratio(log_prob: Tensor, old_log_prob: Tensor, mask: Tensor) -> Tensor:
    """Returns the difference, with 0 on masked steps, where its exponential could overflow."""
    return (log_prob - old_log_prob).where(mask, 0)


def standardized(advantage: Tensor, mask: Tensor, center: bool = True) -> Tensor:
    """Scales the unmasked advantages of all the ranks together to a root mean square of 1.

    With `center`, their mean is first shifted to 0. Without it, each keeps its sign.
    """
    unmasked = advantage.where(mask, 0).double()
    sums = torch.stack([mask.sum(), unmasked.sum(), unmasked.square().sum()])
    count, total, squares = ranks.summed(sums).unbind()
    shift = total * center / count.clamp(min=1)
    deviation = (squares / count.clamp(min=1) - shift.square()).clamp(min=1e-16).sqrt()
    return ((unmasked - shift) * mask / deviation).to(advantage.dtype)


def clipped_surrogate(
    log_ratio: Tensor, advantage: Tensor, loss_weight: Tensor, clip: float
) -> Tensor:
    """Returns PPO's policy loss (Schulman et al. 2017)."""
    ratio = log_ratio.exp()
    surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    return -mean(surrogate, loss_weight)


def policy_gradient(log_prob: Tensor, advantage: Tensor, loss_weight: Tensor) -> Tensor:
    """Returns REINFORCE's loss (Williams 1992)."""
    return -mean(log_prob * advantage, loss_weight)


def value_loss(value: Tensor, returns: Tensor, loss_weight: Tensor) -> Tensor:
    """Returns the mean squared error."""
    return mean((value - returns).square(), loss_weight)


def clipped_value_loss(
    value: Tensor, old_value: Tensor, returns: Tensor, loss_weight: Tensor, clip: float
) -> Tensor:
    """Returns `value_loss`, with nothing to gain from moving more than `clip` from `old_value`."""
    clipped = value.clamp(old_value - clip, old_value + clip)
    squared_error = torch.maximum((value - returns).square(), (clipped - returns).square())
    return mean(squared_error, loss_weight)


def approximate_kl(log_ratio: Tensor, loss_weight: Tensor) -> Tensor:
    """Estimates KL(old || new) as r - 1 - log r, which is unbiased and never negative."""
    return mean(log_ratio.expm1() - log_ratio, loss_weight)
