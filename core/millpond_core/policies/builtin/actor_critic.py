"""The default policy: an encoder, perhaps a recurrent core, and MLPs for actions and values."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from millpond_core.data.batch import Batch, real_steps
from millpond_core.data.tree import Tree, flatten, map_tree
from millpond_core.policies.base import Evaluation
from millpond_core.policies.builtin.encoded_policy import EncodedPolicy
from millpond_core.policies.networks.branching_head import Branches
from millpond_core.policies.networks.cores import Core
from millpond_core.policies.networks.heads import Categoricals, Gaussian, Head
from millpond_core.policies.networks.mlp import mlp
from millpond_core.policies.networks.nested_heads import Alternatives, Independent
from millpond_core.policies.settings import ActorCriticSettings
from millpond_core.policies.spaces.entries import entries, parts
from millpond_core.policies.spaces.supported import Branching
from millpond_core.tensors.convert import filled_steps


class ActorCritic(EncodedPolicy):
    """An actor MLP and a critic MLP, which share the encoder and the core.

    Entries that only the critic may see have an encoder of their own, whose features join after the
    core. So they can reach neither the actions nor the recurrent state.
    """

    static = True
    Settings = ActorCriticSettings

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: ActorCriticSettings,
    ) -> None:
        super().__init__(observation_space, action_space, settings)
        width = self.encoder.width
        self.core = None
        if settings.core:
            self.core = Core(settings.core, width, settings.core_size)
            width += self.core.width
        self.head = make_head(action_space, settings)
        # A small last layer starts the policy close to uniform.
        self.actor = mlp(width, self.head.width, settings, gain=0.01)
        self.critic_encoder = self.make_critic_only_encoder() if settings.critic else None
        if self.critic_encoder:
            width += self.critic_encoder.width
        self.critic = mlp(width, 1, settings, gain=1.0) if settings.critic else None
        if isinstance(action_space, Branching):
            self.reads = (*self.reads, "log_prob_parts")

    def initial_state(self, lanes: int) -> Tree:
        return self.core.initial_state(lanes) if self.core else {}

    def act(
        self, obs: Tree, state: Tree, *, deterministic: bool = False
    ) -> tuple[Tree, dict[str, Tree], Tree]:
        """`obs` may lack the entries that only the critic sees. There is then no field `value`."""
        features, state = self._features(obs, state)
        action, log_prob = self.head.sample(self.actor(features), deterministic, self.allowed(obs))
        fields = _log_prob_fields(log_prob)
        sees_all = not self._critic_only or self._critic_only <= flatten(obs).keys()
        if self.critic is not None and sees_all:
            fields["value"] = self._value(features, obs)
        return action, fields, state

    def value(self, obs: Tree, state: Tree) -> Tensor:
        return self._value(self._features(obs, state)[0], obs)

    def evaluate(self, batch: Batch) -> Evaluation:
        if self.core is None:
            return Evaluation(**self._score(self.encoder(batch["obs"]), batch))
        real = real_steps(batch)
        steps = filled_steps({"obs": batch["obs"], "action": batch["action"]}, real)
        features = self.encoder(steps["obs"])
        memory = self.core.unroll(
            features.unflatten(0, real.shape), batch.info.state, batch.info.first
        )
        scores = self._score(torch.cat([features, memory.flatten(0, 1)], dim=1), steps)
        return Evaluation(**map_tree(lambda rows: rows.view(real.shape).where(real, 0), scores))

    def observe(self, batch: Batch, real: Tensor | None = None) -> None:
        super().observe(batch, real)
        if self.critic_encoder:
            self.critic_encoder.observe(batch["obs"], real)

    def has_untrained_critic(self, weights: Mapping[str, Tensor]) -> bool:
        """Says whether the critic in these weights is as it was made, as a clone's is."""
        # A bias starts at exactly zero, and the first gradient step moves it.
        bias = weights.get(f"critic.{len(self.critic) - 1}.bias") if self.critic else None
        return bias is not None and not bias.any()

    def critic_parameters(self) -> list[Tensor]:
        """Returns the weights that only the critic uses."""
        assert self.critic
        encoder = self.critic_encoder.parameters() if self.critic_encoder else ()
        return [*self.critic.parameters(), *encoder]

    def _act_without_fields(self, obs: Tree, state: Tree, deterministic: bool) -> tuple[Tree, Tree]:
        features, state = self._features(obs, state)
        return self.head.sample(self.actor(features), deterministic, self.allowed(obs))[0], state

    def _features(self, obs: Tree, state: Tree) -> tuple[Tensor, Tree]:
        """Returns the MLPs' input for one step of each lane, and the next recurrent state."""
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
        """Returns the attributes of an `Evaluation` of [N, ...] steps, by name."""
        obs = steps["obs"]
        log_prob, entropy = self.head.score(
            self.actor(features), steps["action"], self.allowed(obs)
        )
        scores = _log_prob_fields(log_prob) | {"entropy": entropy}
        if self.critic is not None:
            scores["value"] = self._value(features, obs)
        return scores


def make_head(space: gymnasium.Space[Any], settings: ActorCriticSettings) -> Head:
    """Returns the head for an action space, which may be nested."""
    if isinstance(space, Branching):
        return Branches(space)
    if isinstance(space, gymnasium.spaces.Discrete):
        return Categoricals(space.n, space.start)
    if isinstance(space, gymnasium.spaces.MultiDiscrete):
        return Categoricals(space.nvec, space.start)
    if isinstance(space, gymnasium.spaces.MultiBinary):
        return Categoricals(np.full(space.shape, 2), np.zeros(space.shape))
    if isinstance(space, gymnasium.spaces.Box):
        return Gaussian(space, settings.initial_log_std, settings.scale_actions)
    inside = [*(parts(space) or {}).items()]
    if isinstance(space, gymnasium.spaces.Dict):
        inside.sort(key=lambda pair: pair[0])  # The weights must not depend on the keys' order.
    heads = {name: make_head(part, settings) for name, part in inside if entries(part)}
    return Alternatives(heads) if isinstance(space, gymnasium.spaces.OneOf) else Independent(heads)


def _log_prob_fields(log_prob: Tree) -> dict[str, Tree]:
    """Returns a head's log-probability as fields: the total, and its parts if it has any."""
    if isinstance(log_prob, Tensor):
        return {"log_prob": log_prob}
    return {"log_prob": torch.stack([*log_prob.values()]).sum(0), "log_prob_parts": log_prob}
