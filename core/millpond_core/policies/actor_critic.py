"""The built-in policy: an encoder, then one tower for actions and one for values."""

from typing import Any

import gymnasium
from torch import Tensor

from millpond_core.batch import Batch
from millpond_core.policies.base import Evaluation
from millpond_core.policies.heads import make_head
from millpond_core.policies.networks import EncodedPolicy, tower
from millpond_core.policies.settings import ActorCriticSettings
from millpond_core.tree import Tree


class ActorCritic(EncodedPolicy):
    """The towers share only the encoder, which has weights only for images."""

    Settings = ActorCriticSettings

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: ActorCriticSettings,
    ) -> None:
        super().__init__(observation_space, action_space, settings)
        self.head = make_head(action_space, settings.initial_log_std)
        # A small last layer starts the policy close to uniform.
        self.actor = tower(self.encoder.width, self.head.width, settings, gain=0.01)
        self.critic = tower(self.encoder.width, 1, settings, gain=1.0) if settings.critic else None

    def act(
        self, obs: Tree, state: Tree, *, deterministic: bool = False
    ) -> tuple[Tensor, dict[str, Tree], Tree]:
        features = self.encoder(obs)
        action, log_prob = self.head.sample(self.actor(features), deterministic)
        fields = {"log_prob": log_prob}
        if self.critic is not None:
            fields["value"] = self.critic(features).squeeze(1)
        return action, fields, state

    def value(self, obs: Tree, state: Tree) -> Tensor:
        assert self.critic is not None
        value: Tensor = self.critic(self.encoder(obs)).squeeze(1)
        return value

    def evaluate(self, batch: Batch) -> Evaluation:
        features = self.encoder(batch["obs"])
        log_prob, entropy = self.head.score(self.actor(features), batch["action"])
        value = None if self.critic is None else self.critic(features).squeeze(1)
        return Evaluation(log_prob, entropy, value)
