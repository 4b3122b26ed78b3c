"""Soft actor-critic, with a learnt temperature (Haarnoja et al. 2018)."""

import copy
import math

import torch
from torch import Tensor, nn

from millpond_core.batch import Batch
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy
from millpond_core.policies.networks import tower
from millpond_core.policies.squashed_gaussian import SquashedGaussian
from millpond_core.tree import Tree
from millpond_learner.off_policy import WindowAlgorithm, follow, n_step
from millpond_learner.optimizer import Optimizer
from millpond_learner.settings import SACSettings


class Critics(nn.Module):
    """Two action values, [2, N], from towers of the policy's shape and an encoder of their own."""

    def __init__(self, policy: SquashedGaussian) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(policy.encoder)
        inputs = self.encoder.width + policy.middle.numel()
        self.towers = nn.ModuleList(tower(inputs, 1, policy.settings, gain=1.0) for _ in range(2))

    def forward(self, obs: Tree, action: Tensor) -> Tensor:
        features = torch.cat([self.encoder(obs), action], 1)
        return torch.stack([each(features).squeeze(1) for each in self.towers])


class SAC(WindowAlgorithm):
    Settings = SACSettings
    settings: SACSettings
    policy: SquashedGaussian

    def __init__(self, policy: Policy, settings: SACSettings) -> None:
        if not isinstance(policy, SquashedGaussian):
            raise ConfigError('sac needs policy.kind = "squashed-gaussian"')
        super().__init__(policy, settings)
        device = policy.middle.device
        self._critics = Critics(policy).to(device)
        self._target = copy.deepcopy(self._critics).requires_grad_(False)
        start = torch.tensor(math.log(settings.initial_temperature), device=device)
        self._log_temperature = nn.ParameterList([start])
        self._critic_optimizer = Optimizer(self._critics, settings)
        self._temperature_optimizer = Optimizer(self._log_temperature, settings)
        wanted = settings.target_entropy
        self._wanted_entropy = -policy.middle.numel() if wanted is None else wanted

    def learn(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        steps, log_temperature = n_step(batch, self.settings.gamma), self._log_temperature[0]
        self._critics.encoder.observe(steps.obs)
        with torch.no_grad():
            temperature = log_temperature.exp()
            action, log_density = self.policy.draw(steps.next_obs)
            worth = self._target(steps.next_obs, action).amin(0) - temperature * log_density
            target = steps.reward + steps.discount * worth
        errors = self._critics(steps.obs, self.policy.to_unit(steps.action)) - target
        value_loss = errors.square().mean(0).dot(steps.share)
        self._critic_optimizer.step(value_loss)

        action, log_density = self.policy.draw(steps.obs)
        gain = self._critics(steps.obs, action).amin(0) - temperature * log_density
        policy_loss = -gain.dot(steps.share)
        self._optimizer.step(policy_loss)
        entropy = -log_density.detach().mean()
        self._temperature_optimizer.step(log_temperature * (entropy - self._wanted_entropy))
        follow(self._target, self._critics, self.settings.tau)

        figures = {"value_loss": value_loss, "policy_loss": policy_loss, "entropy": entropy}
        return errors.abs().mean(0) * batch.info.mask[:, 0], figures | {"temperature": temperature}
