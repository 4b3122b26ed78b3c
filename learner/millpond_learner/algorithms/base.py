"""What the learning loop asks of an algorithm."""

from collections.abc import Iterable
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.execution.choice import Workload, choose_runner
from millpond_core.execution.precision import set_precision
from millpond_core.execution.runner import Runner
from millpond_core.policies.base import Policy
from millpond_core.tensors.convert import device_of
from millpond_learner import ranks
from millpond_learner.ranks import distributed
from millpond_learner.settings import Job, LearnerSettings

_TRAINED_METHODS = ("evaluate", "q_values", "draw", "forward")


class Batches(Protocol):
    """The endless iterator that `Algorithm.update` takes its batches from."""

    def __iter__(self) -> Self: ...
    def __next__(self) -> Batch: ...
    def update_priorities(self, keys: Any, priorities: Any) -> None: ...
    def update_fields(self, keys: Any, columns: Any) -> int: ...


class Algorithm:
    """Improves a policy from batches. Subclass it, and name it with `register_algorithm`.

    Its `update` may do anything, and runs eagerly. A `GradientAlgorithm` defines only a loss, and
    can be compiled or run as a CUDA graph. The learner uses either like this:

    ```
    with client.sample(table, **algorithm.sample_options()) as batches:
        while ...:
            metrics = algorithm.update(batches, progress)
            client.publish(policy.state_dict())
    ```

    Args:
        policy: The policy to train, already on the learner's device.
        settings: The learner's section of the config, as an instance of `Settings`.

    Attributes:
        Settings: A subclass of `LearnerSettings`, whose fields become keys of that section.
    """

    Settings: ClassVar[type[LearnerSettings]] = LearnerSettings
    # With `compile = true`, these go through `torch.compile` if the step is not static.
    _compiled_methods: ClassVar[tuple[str, ...]] = ()
    _why_never_recorded: ClassVar[str | None] = "the algorithm is not a GradientAlgorithm"

    def __init__(self, policy: Policy, settings: Any) -> None:
        self.policy = policy
        self.settings = settings
        self._runner = Runner(device_of(policy))

    def sample_options(self) -> dict[str, Any]:
        """Returns keywords for `Client.sample`: `size`, `length`, `fields`, `shares` or `beta`."""
        return {"size": self.settings.batch_size}

    def update(self, batches: Batches, progress: float) -> dict[str, float]:
        """Trains on one batch or more. The learner publishes the policy after each call.

        Args:
            batches: `next(batches)` waits for a batch. On a window table,
                `batches.update_priorities(keys, priorities)` sends priorities back, and
                `batches.update_fields(keys, columns)` overwrites stored fields.
            progress: The fraction of `run.steps` that is done, from 0 to 1.

        Returns:
            Numbers to log, by name.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update()")

    def average_gradients(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Gives every rank the mean of the ranks' gradients. With one rank it does nothing.

        Call it after `backward()`, and before any clipping and the optimiser's `step()`. Every rank
        must call it equally often, so no decision to call it may depend on the rank's own batch.

        Args:
            parameters: Those whose `grad` is averaged; by default the policy's.
        """
        if ranks.count() == 1:
            return
        given = self.policy.parameters() if parameters is None else parameters
        distributed.average_gradients([each for each in given if each.requires_grad])

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint keeps besides the policy: tensors and plain values.

        By default that is the state of each attribute that is an optimiser, a schedule or a module.
        The attributes' names are the keys, so renaming one makes older checkpoints unreadable.
        """
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned.

        Raises:
            KeyError: The state lacks one of this algorithm's attributes.
        """
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])

    def _choose_runner(self, job: Job) -> None:
        """Applies the keys `compile` and `precision`, once a subclass has made all its networks."""
        parts = self._attributes().values()
        modules = [each for each in parts if isinstance(each, nn.Module)]
        of_torch = [each for each in parts if isinstance(each, torch.optim.Optimizer)]
        self._runner = choose_runner(
            key=f"learners.{job.name}.compile",
            setting=job.learner.compile,
            device=device_of(self.policy),
            owners=[self, *modules, *of_torch],
            workload=self._workload(job),
            methods={type(self.policy): _TRAINED_METHODS, type(self): self._compiled_methods},
            why_never_recorded=self._why_never_recorded,
        )
        set_precision(job.learner.precision, modules)

    def _let_fresh_critics_catch_up(self, job: Job) -> None:
        """Is called before the first update of a run that starts from a saved policy."""

    def _explore_at_random_at_first(self) -> None:
        """Is called before the first publish of any other run."""

    def _workload(self, job: Job) -> Workload:
        return Workload()

    def _attributes(self) -> dict[str, Any]:
        """Returns the attributes among which networks and optimisers are looked for."""
        return vars(self)

    def _stateful(self) -> dict[str, Any]:
        return {
            name: part
            for name, part in self._attributes().items()
            if part is not self.policy and hasattr(part, "load_state_dict")
        }
