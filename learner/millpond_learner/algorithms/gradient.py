"""The base of the algorithms whose gradient step is one function of tensors."""

from collections.abc import Iterable, Iterator
from typing import ClassVar, TypeAlias, get_args

import torch
from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.execution.choice import Workload
from millpond_core.policies.base import Policy, has_state
from millpond_learner.algorithms.base import Algorithm, Batches
from millpond_learner.algorithms.outcomes import Metrics, Outcome, Outcomes, outcome_of
from millpond_learner.maths.batches import minibatch
from millpond_learner.optimizer import Optimizer, optimizers_of
from millpond_learner.schedules import Schedule, value_at
from millpond_learner.settings import Job, OptimizerSettings

Minibatches: TypeAlias = Iterable[Tensor | None]
"""The rows of a batch that each gradient step takes. None stands for the whole batch."""

# What compiling a small network's step costs and saves on a CPU. A recurrent network adds to both
# for each step that it is unrolled.
_SECONDS_TO_COMPILE = 15.0
_SECONDS_SAVED = 0.0007
_SECONDS_TO_COMPILE_A_CELL = 1.5
_SECONDS_SAVED_A_CELL = 0.00007


class GradientAlgorithm(Algorithm):
    """An algorithm that is defined by its loss. It takes a step of Adam on each batch.

    Subclass it and define `loss`. With `static = True`, the whole step is compiled on a CPU and
    runs as a CUDA graph on a GPU. It needs no more code to train on several ranks.

    Args:
        policy: The policy to train, already on the learner's device.
        settings: The learner's section of the config, as an instance of `Settings`.

    Attributes:
        Settings: Subclass it to add keys. It has `learning_rate`, `decay_learning_rate` and
            `max_grad_norm`, besides the keys of `LearnerSettings`.
        static: Set it to True in your class to promise that `loss` and `step` keep no Python state
            and do not branch on a tensor. A subclass must make the promise again.
        optimizer: The policy's optimiser.
        scheduled: The present value of each setting of the type `Scheduled`, as a tensor, by name.
    """

    Settings: ClassVar[type[OptimizerSettings]] = OptimizerSettings
    static: ClassVar[bool] = False

    def __init__(self, policy: Policy, settings: OptimizerSettings) -> None:
        super().__init__(policy, settings)
        self.optimizer = self.make_optimizer(policy)
        self.scheduled = {
            name: torch.full((), 0.0, device=self._runner.device)
            for name in _scheduled_keys(type(settings))
        }
        self._schedule(progress=0)
        self._is_recurrent = has_state(policy.initial_state(1))

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Returns the loss of one batch, and its metrics.

        Args:
            batch: The steps or windows of one gradient step. Those where `batch.info.mask` is false
                must not count.

        Returns:
            `(loss, metrics)`. The loss is a scalar. The metrics are scalar tensors by name, whose
            means over the update are logged. On a window table, "priority" may hold the error of
            each window, [size], which goes back to the table as its priority.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss()")

    def step(self, batch: Batch) -> Metrics:
        """Takes one gradient step, and returns its metrics. This is the function that is recorded.

        Override it to do more than descend `loss`, such as to move a target network.
        """
        loss, metrics = self.loss(batch)
        self.optimizer.step(loss, self._trained_steps(batch).sum())
        return metrics

    def make_optimizer(self, module: nn.Module) -> Optimizer:
        """Returns an optimiser for a network of the algorithm's own. Keep it as an attribute.

        Its `step(loss)` averages the ranks' gradients, clips them, and takes a step of Adam.
        """
        return Optimizer(module, self.settings)

    def update(self, batches: Batches, progress: float) -> dict[str, float]:
        self._schedule(progress)
        outcomes = Outcomes(batches)
        self._take_steps(batches, outcomes)
        return self._summary(*outcomes.finish(self.optimizer.learning_rate))

    def _take_steps(self, batches: Batches, outcomes: Outcomes) -> None:
        """Takes the gradient steps of one update, and adds them to `outcomes`."""
        outcomes.add(self._steps_on(next(batches), [None]))

    def _steps_on(self, batch: Batch, minibatches: Minibatches) -> Iterator[Outcome]:
        return self._runner.repeat(self._step_on, batch, minibatches)

    def _step_on(self, batch: Batch, rows: Tensor | None) -> Outcome:
        if rows is not None:
            batch = minibatch(batch, rows)
        return outcome_of(self.step(batch), batch)

    def _summary(self, history: list[dict[str, float]], learning_rate: float) -> dict[str, float]:
        """Returns an update's metrics, given those of each of its steps."""
        names = dict.fromkeys(name for metrics in history for name in metrics)
        columns = {name: [each[name] for each in history if name in each] for name in names}
        means = {name: sum(column) / len(column) for name, column in columns.items()}
        return means | {"learning_rate": learning_rate}

    def _schedule(self, progress: float) -> None:
        for optimizer in optimizers_of(self).values():
            optimizer.schedule(progress)
        for name, tensor in self.scheduled.items():
            tensor.fill_(value_at(getattr(self.settings, name), progress))

    def _trained_steps(self, batch: Batch) -> Tensor:
        """Marks what the loss is a mean over. The number of those weights this rank's gradient."""
        mask: Tensor = batch.info.mask
        return mask

    def _steps_per_batch(self) -> int:
        return 1

    def _workload(self, job: Job) -> Workload | str:
        cells = job.sequence_length if self._is_recurrent else 0
        return Workload(
            calls=job.expected_batches * self._steps_per_batch(),
            seconds_saved_per_call=_SECONDS_SAVED + cells * _SECONDS_SAVED_A_CELL,
            seconds_to_compile=_SECONDS_TO_COMPILE + cells * _SECONDS_TO_COMPILE_A_CELL,
        )


def _scheduled_keys(kind: type) -> list[str]:
    """A key stays scheduled if a subclass declares it again, as a float with another default."""
    return [
        name
        for base in kind.__mro__
        for name, field in getattr(base, "model_fields", {}).items()
        if Schedule in get_args(field.annotation) and name != "learning_rate"
    ]
