"""N-step returns (Sutton and Barto 2018, chapter 7) over a batch of windows."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree, map_tree
from millpond_core.tensors.unsigned import rearranged


class Transitions(NamedTuple):
    """Each window as one long step, whose target is `reward + discount * V(next_obs)`.

    Every tensor has one row for each window.

    Attributes:
        loss_weight: The importance weight over the batch's size, or 0 if the window is masked.
    """

    obs: Tree
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Tree
    loss_weight: Tensor


def first_steps(batch: Batch) -> tuple[Tree, Tensor]:
    """Returns the `obs` and the `loss_weight` of a batch's `Transitions`."""
    mask = batch.info.mask
    obs = map_tree(lambda leaf: leaf[:, 0], batch["obs"])
    return obs, batch.info.weight * mask[:, 0] / len(mask)


def n_step(batch: Batch, gamma: float) -> Transitions:
    """Sums the discounted rewards of each window of a [size, window, ...] batch.

    The batch may have been sampled with `transitions`, or without.

    A window that a truncation or a censored step cuts short bootstraps from where it stops. One
    that does not bootstrap has its own `obs` as `next_obs`, since a final observation may be NaN.
    """
    mask = batch.info.mask
    ticks = batch.get("ticks", 1) * mask
    elapsed = ticks.cumsum(1)
    has_terminated = (batch["terminated"] & mask).any(1)
    rows = torch.arange(len(mask), device=mask.device)
    last_step = (mask.sum(1) - 1).clamp(min=0)
    obs, loss_weight = first_steps(batch)
    bootstraps = mask[:, 0] & ~has_terminated

    def next_obs(following: Tensor, first: Tensor) -> Tensor:
        rows_that_count = bootstraps.view(-1, *[1] * (first.ndim - 1))
        last = following[:, 0] if following.shape[1] == 1 else following[rows, last_step]
        return last.where(rows_that_count, first)

    return Transitions(
        obs=obs,
        action=batch["action"][:, 0],
        reward=(gamma ** (elapsed - ticks) * batch["reward"] * mask).sum(1),
        discount=gamma ** elapsed[:, -1] * ~has_terminated,
        next_obs=map_tree(partial(rearranged, next_obs), batch["next_obs"], obs),
        loss_weight=loss_weight,
    )
