"""The network of preset `cartpole`, written as a user would write a policy of their own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import millpond


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


@millpond.register_policy("two-towers")
class TwoTowers(millpond.Policy):
    static = True

    def __init__(self, observation_space: Any, action_space: Any, settings: Any) -> None:
        super().__init__(observation_space, action_space, settings)
        self.actor = mlp(observation_space.shape[0], action_space.n)
        self.critic = mlp(observation_space.shape[0], 1)

    def act(self, obs: Tensor, state: Any, *, deterministic: bool = False) -> Any:
        actions = self._distribution(obs)
        action = actions.mode if deterministic else actions.sample()
        fields = {"log_prob": actions.log_prob(action), "value": self.value(obs, state)}
        return action, fields, state

    def value(self, obs: Tensor, state: Any) -> Tensor:
        return torch.squeeze(self.critic(obs), 1)

    def evaluate(self, batch: millpond.Batch) -> millpond.Evaluation:
        actions = self._distribution(batch["obs"])
        log_prob = actions.log_prob(batch["action"])
        return millpond.Evaluation(log_prob, actions.entropy(), self.value(batch["obs"], None))

    def _distribution(self, obs: Tensor) -> Categorical:
        # The peer has the same distribution, and its validation is off too.
        return Categorical(logits=self.actor(obs), validate_args=False)
