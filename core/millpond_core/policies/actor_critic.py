"""The built-in policy: an encoder, then one tower for actions and one for values."""

import itertools
from typing import Any

import gymnasium
from torch import Tensor, nn

from millpond_core.batch import Batch
from millpond_core.policies.base import Evaluation, Policy
from millpond_core.policies.encoders import Encoder, initialized
from millpond_core.policies.heads import make_head
from millpond_core.policies.settings import ActorCriticSettings
from millpond_core.tree import Tree


class ActorCritic(Policy):
    """The towers share only the encoder, which has weights only for images."""

    Settings = ActorCriticSettings

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: ActorCriticSettings,
    ) -> None:
        super().__init__(observation_space, action_space, settings)
        self.encoder = Encoder(observation_space, settings)
        self.head = make_head(action_space, settings.initial_log_std)
        # A small last layer starts the policy close to uniform.
        self.actor = _tower(self.encoder.width, self.head.width, settings, gain=0.01)
        self.critic = _tower(self.encoder.width, 1, settings, gain=1.0) if settings.critic else None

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

    def observe(self, batch: Batch) -> None:
        self.encoder.observe(batch["obs"])


def _tower(inputs: int, outputs: int, settings: ActorCriticSettings, gain: float) -> nn.Sequential:
    activation = nn.Tanh if settings.activation == "tanh" else nn.ReLU
    widths = (inputs, *settings.hidden)
    layers: list[nn.Module] = []
    for narrow, wide in itertools.pairwise(widths):
        layers += [initialized(nn.Linear(narrow, wide)), activation()]
    return nn.Sequential(*layers, initialized(nn.Linear(widths[-1], outputs), gain))
