"""The base of the algorithms whose gradient step is one function of tensors."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.errors import ConfigError
from millpond_core.execution.choice import Workload
from millpond_core.policies.base import Policy, has_state
from millpond_learner.algorithms.base import Algorithm, Batches
from millpond_learner.algorithms.optimizer import Optimizer, optimizers_of
from millpond_learner.algorithms.outcomes import Metrics, Outcome, OutcomeCollector, outcome_of
from millpond_learner.maths.batches import minibatch
from millpond_learner.schedules import scheduled_keys, value_at
from millpond_learner.settings import Job, OptimizerSettings

log = logging.getLogger("millpond")

Minibatches: TypeAlias = Iterable[Tensor | None]
"""The rows of a batch that each gradient step takes. None stands for the whole batch."""

# What compiling a small network's gradient step costs and saves on a CPU. A recurrent network adds
# to both for each time step that it is unrolled over.
_SECONDS_TO_COMPILE = 15.0
_SECONDS_SAVED = 0.0007
_SECONDS_TO_COMPILE_A_TIME_STEP = 1.5
_SECONDS_SAVED_A_TIME_STEP = 0.00007

_LONGEST_HOLD = 0.25  # A policy waits for fresh critics for at most this share of a run.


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
    _why_never_recorded: ClassVar[str | None] = None

    def __init__(self, policy: Policy, settings: OptimizerSettings) -> None:
        super().__init__(policy, settings)
        self.optimizer = self.make_optimizer(policy)
        self.scheduled = {
            name: torch.full((), 0.0, device=self._runner.device)
            for name in scheduled_keys(settings)
            if name != "learning_rate"
        }
        self._schedule(progress=0)
        self._has_updated = False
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
        loss, metrics = loss_and_metrics(self.loss(batch))
        self.optimizer.step(loss, self._trained_steps(batch).sum())
        return metrics

    def make_optimizer(self, *modules: nn.Module) -> Optimizer:
        """Returns one optimiser for all these networks. Keep it, and them, as attributes.

        Its `step(loss)` averages the ranks' gradients, clips them, and takes a step of Adam. With
        `step(loss, only_if=flag)`, nothing changes unless that tensor is true.
        """
        return Optimizer(modules[0] if len(modules) == 1 else nn.ModuleList(modules), self.settings)

    def update(self, batches: Batches, progress: float) -> dict[str, float]:
        self._schedule(progress)
        outcomes = OutcomeCollector(batches)
        self._take_steps(batches, outcomes)
        if not self._has_updated:
            self._check_that_all_is_trained()
            self._has_updated = True
        return self._summary(*outcomes.finish(self.optimizer.learning_rate))

    def _take_steps(self, batches: Batches, outcomes: OutcomeCollector) -> None:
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
        """Marks the steps that the loss is a mean over. Ranks are weighted by their counts."""
        mask: Tensor = batch.info.mask
        return mask

    def _steps_per_batch(self) -> int:
        return 1

    def _steps_to_hold(self, job: Job, needed: float) -> int:
        """Returns for how many gradient steps fresh critics train alone, and logs that."""
        steps = int(min(needed, _LONGEST_HOLD * job.expected_batches * self._steps_per_batch()))
        log.info("the policy stays as it is for %s gradient steps, while its critic learns", steps)
        return steps

    def _workload(self, job: Job) -> Workload:
        length = job.sequence_length if self._is_recurrent else 0
        return Workload(
            calls=job.expected_batches * self._steps_per_batch(),
            seconds_saved_per_call=_SECONDS_SAVED + length * _SECONDS_SAVED_A_TIME_STEP,
            seconds_to_compile=_SECONDS_TO_COMPILE + length * _SECONDS_TO_COMPILE_A_TIME_STEP,
        )

    def _choose_runner(self, job: Job) -> None:
        if self._is_recurrent and job.serves_once and not self.sample_options().get("length"):
            raise ConfigError(
                f"{self.settings.algorithm} asks for single steps, so it cannot train a policy "
                'with recurrent state: have sample_options() give a "length", or subclass PPO'
            )
        super()._choose_runner(job)

    def _attributes(self) -> dict[str, Any]:
        """Looks inside lists and dicts too, and names the second of `critics` "critics.1"."""
        found = dict(vars(self))
        for name, value in vars(self).items():
            if isinstance(value, list | tuple | dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                found |= {f"{name}.{key}": each for key, each in items}
        return found

    def _check_that_all_is_trained(self) -> None:
        """Refuses a network that would keep its first weights, once an update has been made."""
        trained: set[Tensor] = set(self.policy.parameters())
        for name, each in self._attributes().items():
            if isinstance(each, Optimizer) and not each.has_stepped:
                raise ConfigError(
                    f"nothing calls self.{name}.step(loss): override step() to call it, or train "
                    "its network with the policy, by self.optimizer = "
                    "self.make_optimizer(policy, network)"
                )
            if isinstance(each, Optimizer):
                trained.update(each.parameters)
            elif isinstance(each, torch.optim.Optimizer):
                trained.update(p for group in each.param_groups for p in group["params"])
        for name, each in self._attributes().items():
            weights = each.parameters() if isinstance(each, nn.Module) else ()
            if any(weight.requires_grad and weight not in trained for weight in weights):
                raise ConfigError(
                    f"no optimiser trains self.{name}: give it to self.make_optimizer, or call its "
                    "requires_grad_(False) if it is to stay as it is"
                )


def loss_and_metrics(result: Any) -> tuple[Tensor, Metrics]:
    """Checks what a user's `loss` has returned."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise ConfigError("a loss must return (loss, metrics), where the metrics may be {}")
    return result[0], dict(result[1])


def needed_metric(metrics: Metrics, name: str, purpose: str) -> Tensor:
    """Returns a metric that a step depends on, and which a subclass's loss must pass on."""
    if name not in metrics:
        raise ConfigError(
            f'{purpose} needs the metric "{name}": have loss() return the metrics of '
            "super().loss(batch) with its own"
        )
    return metrics[name].detach()
