"""What the built-in algorithms that learn from a window table share."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.policies.base import Policy
from millpond_core.tensors.transfer import to_host
from millpond_learner import fused
from millpond_learner.algorithms.base import Algorithm, Batches
from millpond_learner.optimizer import Optimizer, optimizers_of
from millpond_learner.settings import OffPolicySettings

LEAST_PRIORITY = 1e-6
"""This is added to each error, because a window of priority zero would never be drawn again."""

GPU_STEPS_PER_WAIT = 16
"""Fetching priorities makes the CPU wait for a GPU, so those of this many steps go together."""


class OffPolicyAlgorithm(Algorithm):
    """An update is `gradient_steps` calls of `learn`, each on a batch of its own.

    Checkpoints know `_optimizer`, and the networks and optimisers of subclasses, by their names.
    """

    def __init__(self, policy: Policy, settings: OffPolicySettings) -> None:
        super().__init__(policy, settings)
        self._optimizer = Optimizer(policy, settings)

    def update(self, batches: Batches, progress: float) -> dict[str, float]:
        for optimizer in optimizers_of(self):
            learning_rate = optimizer.schedule(progress)
        history = []
        unsent: list[tuple[Tensor, Tensor]] = []
        for _ in range(self.settings.gradient_steps):
            batch = next(batches)
            errors, metrics = self.learn(batch)
            history.append(torch.stack([*metrics.values()]).detach())
            # A window whose error is not finite spoilt this step, so it gets the least priority.
            priorities = errors.detach().nan_to_num(0, 0, 0) + LEAST_PRIORITY
            unsent.append((batch.info.key, priorities))
            if not priorities.is_cuda or len(unsent) == GPU_STEPS_PER_WAIT:
                _send_priorities(batches, unsent)
        _send_priorities(batches, unsent)
        means = torch.stack(history).mean(0).tolist()
        return dict(zip(metrics, means, strict=True)) | {"learning_rate": learning_rate}

    def learn(self, batch: Batch) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Takes one gradient step. Returns each window's error, for its priority, and metrics."""
        raise NotImplementedError


def _send_priorities(batches: Batches, unsent: list[tuple[Tensor, Tensor]]) -> None:
    """Sends the keys and priorities of each step in turn, and empties the list."""
    fetched = to_host([tensor for pair in unsent for tensor in pair])
    for keys, priorities in zip(fetched[::2], fetched[1::2], strict=True):
        batches.update_priorities(keys, priorities)
    unsent.clear()


@torch.no_grad()
def update_target(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Moves a target network's weights `tau` of the way to its source's, and copies the buffers."""
    fused.lerp_all([*target.parameters()], [*source.parameters()], tau)
    for ours, theirs in zip(target.buffers(), source.buffers(), strict=True):
        ours.copy_(theirs)
