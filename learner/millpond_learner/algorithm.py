"""What the learning loop asks of an algorithm."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self

from millpond_core.batch import Batch
from millpond_core.policies.base import Policy
from millpond_core.policies.settings import PolicySettings
from millpond_learner.settings import LearnerSettings


class Batches(Protocol):
    def __iter__(self) -> Self: ...
    def __next__(self) -> Batch: ...
    def update_priorities(self, keys: Any, priorities: Any) -> None: ...


class Algorithm:
    """Improves a policy from batches.

    ```
    with client.sample(table, **algorithm.sample_options()) as batches:
        while ...:
            figures = algorithm.update(batches, progress)
            client.publish(policy.state_dict())
    ```
    """

    Settings: ClassVar[type[LearnerSettings]] = LearnerSettings

    def __init__(self, policy: Policy, settings: Any) -> None:
        self.policy, self.settings = policy, settings

    @classmethod
    def _own_model(cls, settings: Any, example: Callable[[], Batch]) -> PolicySettings | None:
        """What it trains, if not the run's policy. `example` waits for a batch from its table."""
        return None

    def sample_options(self) -> dict[str, Any]:
        """Keywords for `Client.sample`: `size`, `length`, `fields`, `shares` or `beta`."""
        return {"size": self.settings.batch_size}

    def update(self, batches: Batches, progress: float) -> dict[str, float]:
        """Takes one batch or more, and returns figures to log. `progress` runs from 0 to 1."""
        raise NotImplementedError(f"{type(self).__name__} must define update()")

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps besides the policy: tensors and plain values, nested or not.

        By default it is the state of each attribute that is an optimiser, a schedule or a module.
        """
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        parts = {name: part for name, part in vars(self).items() if part is not self.policy}
        return {name: part for name, part in parts.items() if hasattr(part, "load_state_dict")}
