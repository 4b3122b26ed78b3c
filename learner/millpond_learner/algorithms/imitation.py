"""Learning to take given actions: a dataset's (behaviour cloning) or a teacher's (distillation)."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.data.tree import map_tree
from millpond_core.policies.base import Policy
from millpond_core.policies.builtin.squashed_gaussian import SquashedGaussian
from millpond_core.policies.networks.modes import own_copy
from millpond_core.tensors.convert import filled_steps
from millpond_learner.algorithms.base import Batches
from millpond_learner.algorithms.gradient import GradientAlgorithm
from millpond_learner.algorithms.off_policy import OffPolicyAlgorithm
from millpond_learner.algorithms.outcomes import Metrics, OutcomeCollector
from millpond_learner.algorithms.teacher import Teacher
from millpond_learner.maths import losses
from millpond_learner.maths.batches import shuffled_minibatches
from millpond_learner.settings import BCSettings, DistillSettings, Job


def imitation_loss(policy: Policy, steps: Batch) -> tuple[Tensor, Metrics]:
    """Returns the mean negative log-likelihood of the steps' actions, and the metrics.

    `steps` are [N, ...], or [T, B, ...] sequences for a policy with memory.
    """
    loss_weight = losses.loss_weights(steps.info.mask)
    log_prob, entropy, _ = policy.evaluate(own_copy(steps))
    loss = -losses.mean(log_prob, loss_weight)
    metrics = {"policy_loss": loss, "entropy": losses.mean(entropy, loss_weight)}
    if isinstance(policy, SquashedGaussian):
        # Its deviation depends on the observation, so it could give up on a hard step by widening
        # there. Weighting each step by its variance prevents that (beta-NLL, Seitzer et al. 2022).
        # The entropy gives the variances' geometric mean. The metric stays unweighted.
        weight = loss_weight * (2 * entropy.detach() / policy.middle.numel()).exp()
        loss = -losses.mean(log_prob, weight / weight.sum().clamp(min=1e-30))
    return loss, metrics


class BehaviourCloning(OffPolicyAlgorithm):
    """Makes the actions of a table's windows likely. Every step of a window counts."""

    Settings = BCSettings
    static = True

    def sample_options(self) -> dict[str, Any]:
        return super().sample_options() | {"fields": ["obs", "action"]}

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        as_steps = self._as_sequences if self._is_recurrent else self._as_single_steps
        return imitation_loss(self.policy, as_steps(batch))

    def _as_single_steps(self, windows: Batch) -> Batch:
        mask = windows.info.mask
        return Batch(filled_steps(dict(windows), mask), replace(windows.info, mask=mask.flatten()))

    def _as_sequences(self, windows: Batch) -> Batch:
        """Each window is an episode, so it starts from the policy's initial state."""
        mask, first = windows.info.mask, windows.info.first
        state = map_tree(lambda leaf: leaf.to(mask.device), self.policy.initial_state(len(mask)))
        info = replace(windows.info, mask=mask.T, first=first.T, state=state)
        return Batch(map_tree(lambda leaf: leaf.transpose(0, 1), windows), info)

    def _choose_runner(self, job: Job) -> None:
        if self._is_recurrent:
            BCSettings.check_can_train_memory(job.learner.table, job.draws_episodes)
        super()._choose_runner(job)


class Distillation(GradientAlgorithm):
    """The student acts, and learns what its teacher would have done there (Ross et al. 2011)."""

    Settings = DistillSettings
    static = True
    settings: DistillSettings

    def __init__(self, policy: Policy, settings: DistillSettings) -> None:
        super().__init__(policy, settings)
        self._teacher = Teacher(settings.teacher, student=policy)
        self._sequence_length: int | None = None

    def sample_options(self) -> dict[str, Any]:
        options = {"fields": list(self.policy.reads), "length": self._sequence_length}
        return super().sample_options() | options

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return imitation_loss(self.policy, batch)

    def _take_steps(self, batches: Batches, outcomes: OutcomeCollector) -> None:
        # The teacher runs outside the recorded step, once for all epochs, and need not be static.
        batch = self._teacher.relabel(next(batches))
        settings = self.settings
        rows = shuffled_minibatches(batch.info.mask, settings.minibatch_size, settings.epochs)
        outcomes.add(self._steps_on(batch, rows.unbind()))

    def _steps_per_batch(self) -> int:
        settings = self.settings
        return settings.epochs * -(-settings.batch_size // settings.minibatch_size)

    def _choose_runner(self, job: Job) -> None:
        if self._is_recurrent:
            self._sequence_length = job.sequence_length
        super()._choose_runner(job)
