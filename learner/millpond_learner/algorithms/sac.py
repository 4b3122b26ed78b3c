"""Soft actor-critic, with a learnt temperature (Haarnoja et al. 2018)."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree, map_tree
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.base import Policy, has_state
from millpond_core.policies.encoders import Encoder
from millpond_core.policies.modes import as_when_acting, is_built_in, own_copy
from millpond_core.policies.networks import tower
from millpond_core.policies.own_encoder import OwnEncoder
from millpond_core.policies.settings import NetworkSettings
from millpond_core.policies.squashed_gaussian import SquashedGaussian
from millpond_learner.algorithms.off_policy import OffPolicyAlgorithm, Outcome, TargetMover
from millpond_learner.fast_cpu import td
from millpond_learner.in_step import common_statistics
from millpond_learner.maths.n_step import n_step
from millpond_learner.optimizer import Optimizer
from millpond_learner.settings import SACSettings

_CRITICS_OF_A_USERS_POLICY = NetworkSettings(hidden=(256, 256), activation="relu")


class Critics(nn.Module):
    """Two Q-functions, with one encoder of their own.

    For the built-in policy they have its shape, and start with a copy of its encoder.
    """

    def __init__(self, policy: Policy, action_size: int) -> None:
        super().__init__()
        self.encoder: Encoder | OwnEncoder
        if isinstance(policy, SquashedGaussian):
            settings = policy.settings
            self.encoder = copy.deepcopy(policy.encoder)
        else:
            settings = _CRITICS_OF_A_USERS_POLICY
            self.encoder = Encoder(policy.observation_space, settings)
        inputs = self.encoder.width + action_size
        self.towers = nn.ModuleList(tower(inputs, 1, settings, gain=1.0) for _ in range(2))

    def forward(self, obs: Tree, action: Tensor) -> Tensor:
        """Returns both values, [2, N], of actions that are scaled to lie between -1 and 1."""
        features = torch.cat([self.encoder(obs), action], 1)
        return torch.stack([each(features).squeeze(1) for each in self.towers])


class OwnCritics(nn.Module):
    """Two Q-functions from a policy's `make_critic`. It is called as `Critics` is."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.critics = nn.ModuleList(policy.make_critic() for _ in range(2))

    def forward(self, obs: Tree, action: Tensor) -> Tensor:
        values = (each(map_tree(Tensor.clone, obs), action) for each in self.critics)
        return torch.stack([value.reshape(len(action)) for value in values])


class SAC(OffPolicyAlgorithm):
    """Trains a policy that has `draw(obs)`, as `SquashedGaussian` does."""

    Settings = SACSettings
    settings: SACSettings
    policy: Any

    def __init__(self, policy: Policy, settings: SACSettings) -> None:
        space = policy.action_space
        if not hasattr(policy, "draw") or has_state(policy.initial_state(1)):
            raise ConfigError(
                'sac needs a policy with draw(obs) and no state, as "squashed-gaussian"'
            )
        if not (isinstance(space, Box) and space.is_bounded()):
            raise ConfigError(f"sac needs actions in a bounded Box, not {space}")
        super().__init__(policy, settings)
        device = next(policy.parameters()).device
        low, high = (
            torch.tensor(b, device=device).float().flatten() for b in (space.low, space.high)
        )
        self._middle = (high + low) / 2
        self._half_range = ((high - low) / 2).clamp(min=1e-8)
        has_own = hasattr(policy, "make_critic")
        self._critics = (OwnCritics(policy) if has_own else Critics(policy, len(low))).to(device)
        self._target = copy.deepcopy(self._critics).requires_grad_(False).eval()
        start = torch.tensor(math.log(settings.initial_temperature), device=device)
        self._log_temperature = nn.ParameterList([start])
        self._critic_optimizer = Optimizer(self._critics, settings)
        self._temperature_optimizer = Optimizer(self._log_temperature, settings)
        entropy = settings.target_entropy
        self._target_entropy = -len(low) if entropy is None else entropy
        self._target_mover = TargetMover(self._target, self._critics, is_built_in(policy))
        self._direct = None
        if td.fits(policy) and not settings.compile:
            optimizers = self._optimizer, self._critic_optimizer
            self._direct = td.DirectSAC(policy, self._critics, self._target, *optimizers)

    def learn_from_fetch(self, drawn: Batch) -> Iterator[Outcome]:
        if isinstance(self._critics, Critics):
            with common_statistics(self._critics.encoder):
                self._critics.encoder.observe(map_tree(lambda leaf: leaf[:, 0], drawn["obs"]))
        self._target_mover.start_fetch()
        if self._direct:
            return self._learn_directly(self._direct, drawn)
        return super().learn_from_fetch(drawn)

    def learn(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        steps = n_step(batch, self.settings.gamma)
        log_temperature = self._log_temperature[0]
        with torch.no_grad(), as_when_acting(self.policy):
            temperature = log_temperature.exp()
            action, log_density = self._draw(steps.next_obs)
            next_value = self._target(steps.next_obs, action).amin(0) - temperature * log_density
            target = steps.reward + steps.discount * next_value
        obs = own_copy(self.policy, steps.obs)
        errors = self._critics(obs, self.to_unit(steps.action)) - target
        value_loss = errors.square().mean(0).dot(steps.loss_weight)
        self._critic_optimizer.step(value_loss)

        action, log_density = self._draw(steps.obs)
        soft_value = self._critics(steps.obs, action).amin(0) - temperature * log_density
        policy_loss = -soft_value.dot(steps.loss_weight)
        self._optimizer.step(policy_loss)
        entropy = -log_density.detach().mean()
        self._temperature_optimizer.step(log_temperature * (entropy - self._target_entropy))
        self._target_mover.move(self.settings.tau)

        metrics = {"value_loss": value_loss, "policy_loss": policy_loss, "entropy": entropy}
        return errors.abs().mean(0) * batch.info.mask[:, 0], metrics | {"temperature": temperature}

    def _learn_directly(self, direct: td.DirectSAC, drawn: Batch) -> Iterator[Outcome]:
        """Takes the steps that `learn` would, without autograd."""
        in_units = Batch(
            {**drawn, "action": self.to_unit(drawn["action"][:, 0])[:, None]}, drawn.info
        )
        log_temperature = self._log_temperature[0]
        temperature_grad = self._temperature_optimizer.gradient_buffers()[log_temperature].numpy()
        for steps in td.n_step(in_units, self.settings, direct.features):
            temperature = math.exp(log_temperature.item())
            errors, metrics = direct.learn(steps, temperature, self.settings.tau)
            surplus = metrics["entropy"] - self._target_entropy
            temperature_grad.fill(surplus)
            self._temperature_optimizer.step_from_buffers(log_temperature.item() * surplus)
            metrics["temperature"] = temperature
            yield torch.from_numpy(steps.key), torch.from_numpy(errors), metrics

    def to_unit(self, action: Tensor) -> Tensor:
        """Returns recorded actions as `draw` gives them: [N, size], in [-1, 1]."""
        return ((action.reshape(len(action), -1) - self._middle) / self._half_range).float()

    def _draw(self, obs: Tree) -> tuple[Tensor, Tensor]:
        """Calls the policy's `draw`, and refuses shapes that would broadcast into a wrong loss."""
        action, log_density = self.policy.draw(own_copy(self.policy, obs))
        if action.shape[1:] != self._middle.shape or log_density.shape != action.shape[:1]:
            raise MillpondError(
                f"draw() must return actions [N, {len(self._middle)}] and log-densities [N], not "
                f"{list(action.shape)} and {list(log_density.shape)}"
            )
        return action, log_density
