"""What the built-in policy-gradient algorithms share."""

from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy, has_state
from millpond_learner.algorithm import Algorithm
from millpond_learner.optimizer import Optimizer
from millpond_learner.settings import GradientSettings


class GradientAlgorithm(Algorithm):
    def __init__(self, policy: Policy, settings: GradientSettings) -> None:
        super().__init__(policy, settings)
        if has_state(policy.initial_state(1)):
            raise ConfigError(
                f"{settings.algorithm} trains on single steps, so it cannot train "
                f'policy "{policy.settings.kind}", which has recurrent state'
            )
        self._optimizer = Optimizer(policy, settings)  # checkpoints know it by this name
