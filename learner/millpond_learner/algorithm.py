"""What the learning loop asks of an algorithm."""

from collections.abc import Iterator
from typing import Any, ClassVar

from millpond_core.batch import Batch
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy, has_state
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

    def _refuse_recurrent_policy(self) -> None:
        if has_state(self.policy.initial_state(1)):
            raise ConfigError(
                f"{self.settings.algorithm} trains on single steps, so it cannot train "
                f'policy "{self.policy.settings.kind}", which has recurrent state'
            )

    def sample_options(self) -> dict[str, Any]:
        """The `size`, `length` and `fields` of `Client.sample`."""
        return {"size": self.settings.batch_size}

    def update(self, batches: Iterator[Batch], progress: float) -> dict[str, float]:
        """Takes one batch or more, and returns figures to log. `progress` runs from 0 to 1."""
        raise NotImplementedError(f"{type(self).__name__} must define update()")
