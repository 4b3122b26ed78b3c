"""Losses as pure functions. All inputs have one shape, and `share` comes from `shares(mask)`."""

import torch
from torch import Tensor

from millpond_core.errors import MillpondError


def shares(mask: Tensor) -> Tensor:
    """Each step's share of a mean over unmasked steps. All are zero if every step is masked."""
    return mask / mask.sum().clamp(min=1)


def mean(values: Tensor, share: Tensor) -> Tensor:
    if values.shape != share.shape:
        raise MillpondError(
            f"a policy must give one number a step, {list(share.shape)}, but what it gave "
            f"led to {list(values.shape)}"
        )
    return values.to(share.dtype).flatten().dot(share.flatten())


def log_ratio(log_prob: Tensor, acted: Tensor, mask: Tensor) -> Tensor:
    """Zero on masked steps, where its exponential could otherwise overflow into the loss."""
    return (log_prob - acted).where(mask, 0)


def standardized(values: Tensor, share: Tensor) -> Tensor:
    return unit_scaled(values - mean(values, share), share)


def unit_scaled(values: Tensor, share: Tensor) -> Tensor:
    """Divided by the root mean square, which keeps each sign."""
    return values * (share > 0) / mean(values.square(), share).sqrt().clamp(min=1e-8)


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, share: Tensor, clip: float) -> Tensor:
    """PPO's policy loss (Schulman et al. 2017)."""
    ratio = log_ratio.exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    return -mean(gain, share)


def policy_gradient(log_prob: Tensor, weight: Tensor, share: Tensor) -> Tensor:
    """REINFORCE's loss (Williams 1992)."""
    return -mean(log_prob * weight, share)


def value_loss(value: Tensor, returns: Tensor, share: Tensor) -> Tensor:
    """The mean squared error."""
    return mean((value - returns).square(), share)


def clipped_value_loss(
    value: Tensor, old_value: Tensor, returns: Tensor, share: Tensor, clip: float
) -> Tensor:
    """As `value_loss`, with nothing to gain from moving more than `clip` from the old value."""
    held_back = value.clamp(old_value - clip, old_value + clip)
    return mean(torch.maximum((value - returns).square(), (held_back - returns).square()), share)


def approximate_kl(log_ratio: Tensor, share: Tensor) -> Tensor:
    """KL(old || new) by the estimator r - 1 - log r, which is unbiased and never negative."""
    return mean(log_ratio.expm1() - log_ratio, share)
