"""Losses as pure functions. All inputs have one shape, and means are over unmasked steps."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Zero if every step is masked."""
    if values.shape != mask.shape:
        raise ValueError(f"expected one number a step, {list(mask.shape)}: {list(values.shape)}")
    return torch.where(mask, values, 0.0).sum() / mask.sum().clamp(min=1)


def standardized(values: Tensor, mask: Tensor) -> Tensor:
    centred = values - masked_mean(values, mask)
    return unit_scaled(centred, mask)


def unit_scaled(values: Tensor, mask: Tensor) -> Tensor:
    """Divided by the root mean square, which keeps each sign."""
    return values * mask / masked_mean(values.square(), mask).sqrt().clamp(min=1e-8)


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, mask: Tensor, clip: float) -> Tensor:
    """PPO's policy loss (Schulman et al. 2017)."""
    ratio = log_ratio.exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    return -masked_mean(gain, mask)


def policy_gradient(log_prob: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
    """REINFORCE's loss (Williams 1992)."""
    return -masked_mean(log_prob * weight, mask)


def value_loss(value: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
    """Half the squared error."""
    return 0.5 * masked_mean((value - returns).square(), mask)


def clipped_value_loss(
    value: Tensor, old_value: Tensor, returns: Tensor, mask: Tensor, clip: float
) -> Tensor:
    """As `value_loss`, with nothing to gain from moving more than `clip` from the old value."""
    held_back = old_value + (value - old_value).clamp(-clip, clip)
    worse = torch.maximum((value - returns).square(), (held_back - returns).square())
    return 0.5 * masked_mean(worse, mask)


def approximate_kl(log_ratio: Tensor, mask: Tensor) -> Tensor:
    """KL(old || new) by the estimator r - 1 - log r, which is unbiased and never negative."""
    return masked_mean(log_ratio.expm1() - log_ratio, mask)
