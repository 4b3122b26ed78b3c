"""What the built-in algorithms that learn from a window table share."""

from typing import Any

import torch
from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.policies.base import PaddingAwarePolicy, Policy
from millpond_learner.algorithms.base import Batches
from millpond_learner.algorithms.gradient import GradientAlgorithm
from millpond_learner.algorithms.outcomes import OutcomeCollector
from millpond_learner.maths.values import ScaleForBins
from millpond_learner.settings import OffPolicySettings, TDSettings


class OffPolicyAlgorithm(GradientAlgorithm):
    """An update is `gradient_steps` steps, each on a batch of its own."""

    settings: OffPolicySettings

    def sample_options(self) -> dict[str, Any]:
        return {"size": self.settings.batch_size * self.settings.batches_per_fetch}

    def _of_transitions(self, options: dict[str, Any]) -> dict[str, Any]:
        """Has the sampler fetch only the two observations of each n-step transition."""
        kind = type(self.policy)
        # A user's own `observe` is promised whole steps. The built-in ones read only `obs`.
        sees_steps = not issubclass(kind, PaddingAwarePolicy) and kind.observe is not Policy.observe
        return options | {"transitions": not sees_steps}

    def _take_steps(self, batches: Batches, outcomes: OutcomeCollector) -> None:
        count = self.settings.batches_per_fetch
        drawn = next(batches)
        self._begin_update(drawn)
        # Windows come sorted by source, so each step takes every count-th of those fetched.
        rows = torch.arange(len(drawn.info.key), device=drawn.info.key.device)
        minibatches = [None] if count == 1 else rows.view(-1, count).T.contiguous().unbind()
        outcomes.add(self._steps_on(drawn, minibatches))
        for _ in range(self.settings.gradient_steps // count - 1):
            outcomes.add(self._steps_on(next(batches), minibatches))

    def _begin_update(self, batch: Batch) -> None:
        """Is called with an update's first batch, once the policy's normalisers have seen it."""


class TDAlgorithm(OffPolicyAlgorithm):
    """Learns action values by temporal differences, as numbers or as distributions over bins."""

    settings: TDSettings

    def __init__(self, policy: Policy, settings: TDSettings, has_bins: bool) -> None:
        super().__init__(policy, settings)
        scale = ScaleForBins(settings.gamma).to(self._runner.device) if has_bins else None
        self.reward_scale = scale

    def _begin_update(self, batch: Batch) -> None:
        if self.reward_scale:
            self.reward_scale.widen(batch)

    def _scaled(self, batch: Batch) -> Batch:
        """Returns the batch with its rewards in the units of the networks' values."""
        return self.reward_scale(batch) if self.reward_scale else batch


class TargetMover:
    """Has a target network follow its source."""

    def __init__(self, target: nn.Module, source: nn.Module) -> None:
        self._target_weights: list[Tensor] = [*target.parameters()]
        self._source_weights: list[Tensor] = [*source.parameters()]
        # A module may replace a buffer by another, so each is looked up anew.
        self._buffers = [
            (ours, theirs, name)
            for ours, theirs in zip(target.modules(), source.modules(), strict=True)
            for name, _ in ours.named_buffers(recurse=False)
        ]

    @torch.no_grad()
    def move(self, tau: float) -> None:
        """Moves the weights `tau` of the way, and copies the buffers."""
        torch._foreach_lerp_(self._target_weights, self._source_weights, tau)
        self.copy_buffers()

    @torch.no_grad()
    def copy_buffers(self) -> None:
        for target, source, name in self._buffers:
            getattr(target, name).copy_(getattr(source, name))
