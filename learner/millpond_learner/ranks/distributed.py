"""Keeps the ranks' copies of a policy the same: their gradients, statistics and weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean

import torch
from torch import Tensor, nn

from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy
from millpond_core.policies.networks.modes import own_statistics
from millpond_core.policies.networks.normalize import RunningMoments
from millpond_learner import ranks


@torch.no_grad()
def average_gradients(parameters: Sequence[Tensor]) -> None:
    """Gives each parameter the mean of the ranks' `grad`, unless no rank has one for it."""
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    used = gradients[0].new_tensor([each.grad is not None for each in parameters])
    *means, used = ranks.weighted_means([*gradients, used], weight=1.0)
    for index in used.nonzero()[:, 0].tolist():
        parameters[index].grad = gradients[index].copy_(means[index])


@contextmanager
def common_statistics(module: nn.Module) -> Iterator[None]:
    """Has the module's running moments take in what any rank shows them inside this block."""
    everything = module.modules() if ranks.count() > 1 else ()
    moments = [each for each in everything if isinstance(each, RunningMoments)]
    before = [(each.count.clone(), each.mean.double(), each.variance.double()) for each in moments]
    yield
    if not moments:
        return
    # Each rank's news is a count, a sum and a sum of squares, about the mean from before.
    news = []
    for each, (count, mean, variance) in zip(moments, before, strict=True):
        shift = each.mean - mean
        squares = each.count * (each.variance + shift.square()) - count * variance
        news.append(torch.stack([each.count - count, each.count * shift, squares]))
    totals = ranks.summed(torch.cat([each.flatten() for each in news]))
    parts = totals.split([each.numel() for each in news])
    for each, (count, mean, variance), part in zip(moments, before, parts, strict=True):
        added, shifts, squares = part.view(3, *count.shape)
        each.count.copy_(count + added)
        shift = shifts / each.count.clamp(min=1)
        spread = (count * variance + squares) / each.count.clamp(min=1) - shift.square()
        each.mean.copy_(mean + shift)
        each.variance.copy_(spread.clamp(min=0).where(added > 0, variance))


@torch.no_grad()
def agree_on_update(
    policy: Policy, metrics: Mapping[str, float], algorithm: str
) -> dict[str, float]:
    """Returns the ranks' mean metrics, after checking that they still have the same weights."""
    if ranks.count() == 1:
        return dict(metrics)
    for buffer in own_statistics(policy):
        ranks.copy_from_first(buffer)
    checksum = float(sum(each.sum(dtype=torch.float64) for each in policy.parameters()))
    reports = ranks.gathered([checksum, {name: float(each) for name, each in metrics.items()}])
    checksums = [each for each, _ in reports]
    if not all(math.isclose(each, checksum, rel_tol=1e-9, abs_tol=1e-7) for each in checksums):
        raise ConfigError(
            f'the ranks have different weights after an update of "{algorithm}": it must call '
            "self.average_gradients() between each backward() and its optimiser's step()"
        )
    return {name: fmean(each[name] for _, each in reports if name in each) for name in metrics}
