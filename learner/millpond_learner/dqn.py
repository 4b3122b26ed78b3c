"""Double DQN (van Hasselt et al. 2016) on prioritized n-step windows, as Ape-X trains it."""

import copy
from typing import Any

import torch
from torch import Tensor

from millpond_core.batch import Batch
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy, has_state
from millpond_learner.off_policy import WindowAlgorithm, follow, n_step
from millpond_learner.settings import DQNSettings


class DQN(WindowAlgorithm):
    Settings = DQNSettings
    settings: DQNSettings
    policy: Any

    def __init__(self, policy: Policy, settings: DQNSettings) -> None:
        if not hasattr(policy, "q_values") or has_state(policy.initial_state(1)):
            raise ConfigError('dqn needs a policy with q_values(obs) and no state, as "q-network"')
        super().__init__(policy, settings)
        self._target: Any = copy.deepcopy(policy).requires_grad_(False)

    def learn(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        steps = n_step(batch, self.settings.gamma)
        with torch.no_grad():
            best = self.policy.q_values(steps.next_obs).argmax(1, keepdim=True)
            worth = self._target.q_values(steps.next_obs).gather(1, best).squeeze(1)
            target = steps.reward + steps.discount * worth
        choice = steps.action.long()[:, None] - int(self.policy.action_space.start)
        value = self.policy.q_values(steps.obs).gather(1, choice).squeeze(1)
        # Not Huber's loss, which tends to the median target and so plays down rare falls.
        loss = (value - target).square().dot(steps.share) / 2
        self._optimizer.step(loss)
        follow(self._target, self.policy, self.settings.tau)
        errors = (value - target).abs() * batch.info.mask[:, 0]
        return errors, {"value_loss": loss, "value": value.mean()}
