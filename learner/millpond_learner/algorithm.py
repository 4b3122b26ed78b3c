"""What the learning loop asks of an algorithm."""

from collections.abc import Iterator
from typing import Any, ClassVar

from millpond_core.batch import Batch
from millpond_core.policies.base import Policy
from millpond_learner.settings import LearnerSettings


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

    def sample_options(self) -> dict[str, Any]:
        """The `size`, `length` and `fields` of `Client.sample`."""
        return {"size": self.settings.batch_size}

    def update(self, batches: Iterator[Batch], progress: float) -> dict[str, float]:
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
