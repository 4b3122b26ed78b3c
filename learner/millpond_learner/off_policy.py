"""What the algorithms that learn from windows share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from millpond_core.batch import Batch
from millpond_core.policies.base import Policy
from millpond_core.tree import Tree, map_tree
from millpond_learner.algorithm import Algorithm, Batches
from millpond_learner.optimizer import Optimizer
from millpond_learner.settings import ReplaySettings

LEAST_PRIORITY = 1e-6
"""Added to each error, because a window of priority zero would never be drawn again."""


class WindowAlgorithm(Algorithm):
    """An update is `gradient_steps` calls of `learn`, each on a batch of its own."""

    def __init__(self, policy: Policy, settings: ReplaySettings) -> None:
        super().__init__(policy, settings)
        self._optimizer = Optimizer(policy, settings)

    def update(self, batches: Batches, progress: float) -> dict[str, float]:
        for optimizer in [each for each in vars(self).values() if isinstance(each, Optimizer)]:
            rate = optimizer.schedule(progress)
        history = []
        for _ in range(self.settings.gradient_steps):
            batch = next(batches)
            errors, figures = self.learn(batch)
            history.append(torch.stack([*figures.values()]).detach())
            # A window whose error is not finite cost this step, and should not be drawn again.
            priorities = errors.detach().nan_to_num(0, 0, 0) + LEAST_PRIORITY
            batches.update_priorities(batch.info.key, priorities)
        means = torch.stack(history).mean(0).tolist()
        return dict(zip(figures, means, strict=True)) | {"learning_rate": rate}

    def learn(self, batch: Batch) -> tuple[Tensor, Mapping[str, Tensor]]:
        """One gradient step. Returns each window's error, to be its priority, and figures."""
        raise NotImplementedError


class Transitions(NamedTuple):
    """Each window as one long step, whose target is `reward + discount * V(next_obs)`."""

    obs: Tree
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Tree
    share: Tensor  # of the loss: the importance weight over the size, and 0 if all is masked


def n_step(batch: Batch, gamma: float) -> Transitions:
    """A window that a truncation or a censored step cuts short bootstraps from where it stops."""
    mask = batch.info.mask
    ticks = batch.get("ticks", 1) * mask
    elapsed = ticks.cumsum(1)
    reward = (gamma ** (elapsed - ticks) * batch["reward"] * mask).sum(1)
    discount = gamma ** elapsed[:, -1] * ~(batch["terminated"] & mask).any(1)
    rows, last = torch.arange(len(mask), device=mask.device), (mask.sum(1) - 1).clamp(min=0)
    return Transitions(
        map_tree(lambda leaf: leaf[:, 0], batch["obs"]),
        batch["action"][:, 0],
        reward,
        discount,
        map_tree(lambda leaf: leaf[rows, last], batch["next_obs"]),
        batch.info.weight * mask[:, 0] / len(mask),
    )


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Moves a target network's weights `tau` of the way to its source's, and copies its buffers."""
    weights: list[Any] = [[*target.parameters()], [*source.parameters()]]
    torch._foreach_lerp_(weights[0], weights[1], tau)
    for ours, theirs in zip(target.buffers(), source.buffers(), strict=True):
        ours.copy_(theirs)
