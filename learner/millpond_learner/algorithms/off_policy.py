"""What the built-in algorithms that learn from a window table share."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.policies.base import Policy
from millpond_core.tensors.transfer import to_host
from millpond_learner import fused
from millpond_learner.algorithms.base import Algorithm, Batches
from millpond_learner.maths.batches import dealt
from millpond_learner.optimizer import Optimizer, optimizers_of
from millpond_learner.settings import OffPolicySettings

LEAST_PRIORITY = 1e-6
"""This is added to each error, because a window of priority zero would never be drawn again."""

GPU_STEPS_PER_WAIT = 16
"""Fetching priorities makes the CPU wait for a GPU, so those of this many steps go together."""


Outcome = tuple[Tensor, Tensor, Mapping[str, Any]]
"""What one gradient step gives: its windows' keys, their errors, and its metrics."""


class OffPolicyAlgorithm(Algorithm):
    """An update is `gradient_steps` calls of `learn`, each on a batch of its own.

    Checkpoints know `_optimizer`, and the networks and optimisers of subclasses, by their names.
    """

    def __init__(self, policy: Policy, settings: OffPolicySettings) -> None:
        super().__init__(policy, settings)
        self._optimizer = Optimizer(policy, settings)

    def sample_options(self) -> dict[str, Any]:
        return {"size": self.settings.batch_size * self.settings.batches_per_fetch}

    def update(self, batches: Batches, progress: float) -> dict[str, float]:
        for optimizer in optimizers_of(self):
            learning_rate = optimizer.schedule(progress)
        history = []
        unsent: list[tuple[Tensor, Tensor]] = []
        for _ in range(self.settings.gradient_steps // self.settings.batches_per_fetch):
            for keys, errors, metrics in self.learn_from_fetch(next(batches)):
                history.append(_as_row([*metrics.values()]))
                unsent.append((keys, errors.detach()))
            if not errors.is_cuda or len(unsent) >= GPU_STEPS_PER_WAIT:
                _send_priorities(batches, unsent)
        _send_priorities(batches, unsent)
        rows = torch.stack(history).tolist() if isinstance(history[0], Tensor) else history
        means = [sum(column) / len(rows) for column in zip(*rows, strict=True)]
        return dict(zip(metrics, means, strict=True)) | {"learning_rate": learning_rate}

    def learn_from_fetch(self, drawn: Batch) -> Iterator[Outcome]:
        """Takes a gradient step on each of the batches that were fetched together."""
        for batch in dealt(drawn, self.settings.batches_per_fetch):
            yield batch.info.key, *self.learn(batch)

    def learn(self, batch: Batch) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Takes one gradient step. Returns each window's error, for its priority, and metrics."""
        raise NotImplementedError


def _as_row(metrics: list[Any]) -> Any:
    """Makes one tensor of metrics that are tensors. Reading them now would wait for a GPU."""
    return torch.stack(metrics).detach() if isinstance(metrics[0], Tensor) else metrics


def _send_priorities(batches: Batches, unsent: list[tuple[Tensor, Tensor]]) -> None:
    """Sends the priorities that the steps' errors make, in order, and empties the list."""
    if unsent:
        keys, errors = map(torch.cat, zip(*unsent, strict=True))
        # A window whose error is not finite spoilt its step, so it gets the least priority.
        batches.update_priorities(*to_host([keys, errors.nan_to_num(0, 0, 0) + LEAST_PRIORITY]))
        unsent.clear()


class TargetMover:
    """Moves a target network towards its source.

    A user's network may change its buffers on any step. A built-in one has only its normalisers,
    which move once for each fetch.
    """

    def __init__(self, target: nn.Module, source: nn.Module, is_built_in: bool) -> None:
        self._target = target
        self._source = source
        self._is_built_in = is_built_in
        self._target_weights: list[Tensor] = [*target.parameters()]
        self._source_weights: list[Tensor] = [*source.parameters()]

    def start_fetch(self) -> None:
        if self._is_built_in:
            self._copy_buffers()

    def move(self, tau: float) -> None:
        """Moves the weights `tau` of the way, after a gradient step."""
        fused.lerp_all(self._target_weights, self._source_weights, tau)
        if not self._is_built_in:
            self._copy_buffers()

    @torch.no_grad()
    def _copy_buffers(self) -> None:
        for ours, theirs in zip(self._target.buffers(), self._source.buffers(), strict=True):
            ours.copy_(theirs)
