"""Q-learning on whole windows, for a network with memory (R2D2: Kapturowski et al. 2019).

Everything here is time-major, as recurrent networks take it.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree, map_tree
from millpond_core.tensors.unsigned import rearranged

_SHARE_OF_THE_LARGEST_ERROR = 0.9


class Observations(NamedTuple):
    """Sequences of observations as [T, size, ...], and which of them a network may be shown."""

    obs: Tree
    real: Tensor


class Sequences(NamedTuple):
    """A batch of windows, split into the burn-in and the steps that are trained on.

    A window that starts an episode has no burn-in, since its state is exact. Otherwise the first
    steps of episodes would never be trained on.

    Attributes:
        warm_up: The first `burn_in` observations of every window.
        burns_in: [size], which windows have a burn-in.
        trained: The observation before each trained step, and the one after the last, [T + 1, ...].
        action: [T, size], like all that follow.
        reward: It is zero where the mask is false.
        discount: It is zero after a terminal step.
        mask: Which steps are trained on.
    """

    warm_up: Observations
    burns_in: Tensor
    trained: Observations
    action: Tensor
    reward: Tensor
    discount: Tensor
    mask: Tensor


def as_sequences(batch: Batch, burn_in: int, gamma: float) -> Sequences:
    """Takes a [size, window, ...] batch whose windows stay within their episodes."""
    mask = batch.info.mask
    size, window = mask.shape
    goes_on = mask & ~batch["terminated"]  # A terminal observation may hold anything.
    join = partial(rearranged, lambda first, later: torch.cat([first[:, :1], later], dim=1))
    obs = map_tree(join, batch["obs"], batch["next_obs"])
    real = join(mask, goes_on)

    burns_in = _burns_in(batch, burn_in)
    times = torch.arange(window + 1, device=mask.device)[:, None] + burn_in * burns_in
    rows = torch.arange(size, device=mask.device)

    def after_burn_in(steps: Tensor) -> Tensor:
        """Beyond a window's end this repeats its last entry, which the masks then hide."""
        length = steps.shape[1]
        return rearranged(lambda each: each[rows, times[:length].clamp(max=length - 1)], steps)

    def during_burn_in(steps: Tensor) -> Tensor:
        return steps[:, :burn_in].transpose(0, 1)

    trained = after_burn_in(mask) & (times[:-1] < window)
    return Sequences(
        warm_up=Observations(map_tree(during_burn_in, obs), during_burn_in(real)),
        burns_in=burns_in,
        trained=Observations(map_tree(after_burn_in, obs), after_burn_in(real) & (times <= window)),
        action=after_burn_in(batch["action"]),
        reward=after_burn_in(batch["reward"]) * trained,
        discount=after_burn_in(gamma ** batch.get("ticks", 1) * goes_on),
        mask=trained,
    )


def trained_steps(batch: Batch, burn_in: int) -> Tensor:
    """Returns which steps of a batch's windows are trained on, [size, window]."""
    mask: Tensor = batch.info.mask
    times = torch.arange(mask.shape[1], device=mask.device)
    return mask & (times >= burn_in * _burns_in(batch, burn_in)[:, None])


def _burns_in(batch: Batch, burn_in: int) -> Tensor:
    first: Tensor = batch.info.first
    return ~first[:, 0] & (burn_in > 0)


def n_step_targets(steps: Sequences, next_value: Tensor, n: int) -> Tensor:
    """Returns each step's n-step return. Near its sequence's end, a step bootstraps sooner.

    `next_value` is [T, size]: the value of the observation after each step.
    """
    has_a_next_step = torch.cat([steps.mask[1:], torch.zeros_like(steps.mask[:1])])
    target = steps.reward + steps.discount * next_value
    for _ in range(n - 1):
        later = target.roll(-1, dims=0).where(has_a_next_step, next_value)
        target = steps.reward + steps.discount * later
    return target


def sequence_priority(errors: Tensor, mask: Tensor) -> Tensor:
    """Mixes the largest and the mean of each sequence's absolute errors."""
    errors = errors.abs() * mask
    mean = errors.sum(0) / mask.sum(0).clamp(min=1)
    return mean.lerp(errors.amax(0), _SHARE_OF_THE_LARGEST_ERROR)
