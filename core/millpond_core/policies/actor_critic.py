"""The built-in policy: an encoder, perhaps a core, then towers for actions and for values."""

from typing import Any

import gymnasium
import torch
from torch import Tensor

from millpond_core.batch import Batch, real_steps
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Evaluation
from millpond_core.policies.cores import Core
from millpond_core.policies.encoders import Encoder
from millpond_core.policies.heads import make_head
from millpond_core.policies.inputs import entries
from millpond_core.policies.networks import EncodedPolicy, tower
from millpond_core.policies.settings import ActorCriticSettings
from millpond_core.spaces import Branching
from millpond_core.tree import Tree, flatten, map_tree


class ActorCritic(EncodedPolicy):
    """The towers share the encoder and the core. What only the critic sees joins after those."""

    Settings = ActorCriticSettings

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: ActorCriticSettings,
    ) -> None:
        secret = {
            *entries(observation_space, settings.critic_only, "policy.critic_only"),
            *entries(observation_space, settings.conditions, "policy.conditions"),
        }
        super().__init__(observation_space, action_space, settings, secret)
        width, self._secret = self.encoder.width, secret
        if width == 0:
            raise ConfigError("policy.critic_only and conditions leave nothing to act on")
        self.core = Core(settings.core, width, settings.core_size) if settings.core else None
        width += self.core.width if self.core else 0
        self.head = make_head(action_space, settings.initial_log_std)
        # A small last layer starts the policy close to uniform.
        self.actor = tower(width, self.head.width, settings, gain=0.01)
        self.critic_encoder = None
        if secret and settings.critic:
            public = flatten(observation_space).keys() - secret
            self.critic_encoder = Encoder(observation_space, settings, public)
            width += self.critic_encoder.width
        self.critic = tower(width, 1, settings, gain=1.0) if settings.critic else None
        if isinstance(action_space, Branching):
            self.reads = (*self.reads, "log_prob_parts")

    def initial_state(self, lanes: int) -> Tree:
        return self.core.initial_state(lanes) if self.core else {}

    def act(
        self, obs: Tree, state: Tree, *, deterministic: bool = False
    ) -> tuple[Tree, dict[str, Tree], Tree]:
        """After training `obs` may lack the critic's own entries, and there is then no value."""
        features, state = self._step(obs, state)
        action, log_prob = self.head.sample(self.actor(features), deterministic, self.allowed(obs))
        fields = _totalled(log_prob)
        if self.critic is not None and (not self._secret or self._secret <= flatten(obs).keys()):
            fields["value"] = self._value(features, obs)
        return action, fields, state

    def value(self, obs: Tree, state: Tree) -> Tensor:
        return self._value(self._step(obs, state)[0], obs)

    def evaluate(self, batch: Batch) -> Evaluation:
        if self.core is None:
            return Evaluation(**self._score(self.encoder(batch["obs"]), batch))
        # The zeros of padding need not be in the spaces, so only real steps go through.
        real = real_steps(batch)
        steps = map_tree(lambda leaf: leaf[real], {name: batch[name] for name in ("obs", "action")})
        features = self.encoder(steps["obs"])
        memory = self.core.unroll(features, batch.info.state, batch.info.first, real)
        scores = self._score(torch.cat([features, memory], dim=1), steps)
        return Evaluation(
            **map_tree(lambda each: each.new_zeros(real.shape).masked_scatter(real, each), scores)
        )

    def observe(self, batch: Batch) -> None:
        super().observe(batch)
        if self.critic_encoder:
            self.critic_encoder.observe(batch["obs"])

    def _step(self, obs: Tree, state: Tree) -> tuple[Tensor, Tree]:
        features = self.encoder(obs)
        if self.core is None:
            return features, state
        memory, state = self.core.step(features, state)
        return torch.cat([features, memory], dim=1), state

    def _value(self, features: Tensor, obs: Tree) -> Tensor:
        assert self.critic is not None
        if self.critic_encoder:
            features = torch.cat([features, self.critic_encoder(obs)], dim=1)
        value: Tensor = self.critic(features).squeeze(1)
        return value

    def _score(self, features: Tensor, steps: Tree) -> dict[str, Tree]:
        obs = steps["obs"]
        log_prob, entropy = self.head.score(
            self.actor(features), steps["action"], self.allowed(obs)
        )
        scores = _totalled(log_prob) | {"entropy": entropy}
        return scores if self.critic is None else scores | {"value": self._value(features, obs)}


def _totalled(log_prob: Tree) -> dict[str, Tree]:
    if isinstance(log_prob, Tensor):
        return {"log_prob": log_prob}
    return {"log_prob": torch.stack([*log_prob.values()]).sum(0), "log_prob_parts": log_prob}
