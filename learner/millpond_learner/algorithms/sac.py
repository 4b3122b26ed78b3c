"""Soft actor-critic, with a learnt temperature (Haarnoja et al. 2018)."""

import copy
import math
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.base import Policy, has_state
from millpond_core.policies.encoded_policy import JoinedEncoders
from millpond_core.policies.encoders import Encoder
from millpond_core.policies.modes import as_when_acting, own_copy
from millpond_core.policies.networks import tower
from millpond_core.policies.own_encoder import OwnEncoder
from millpond_core.policies.settings import NetworkSettings
from millpond_core.policies.squashed_gaussian import SquashedGaussian
from millpond_learner.algorithms.gradient import loss_and_metrics, needed_metric
from millpond_learner.algorithms.off_policy import OffPolicyAlgorithm, TargetMover
from millpond_learner.algorithms.outcomes import PRIORITY, Metrics
from millpond_learner.in_step import common_statistics
from millpond_learner.maths.n_step import first_steps, n_step
from millpond_learner.settings import Job, SACSettings

_CRITICS_OF_A_USERS_POLICY = NetworkSettings(hidden=(256, 256), activation="relu")
_BACKUPS_TO_CATCH_UP = 20  # The target network takes in one backup in about 1 / tau steps.
_LOG_STD_TO_CATCH_UP = 1.0


class Critics(nn.Module):
    """Two Q-functions, with one encoder of their own.

    For the built-in policy they have its shape, and start with a copy of its encoder.
    """

    static = True

    def __init__(self, policy: Policy, action_size: int) -> None:
        super().__init__()
        self.encoder: Encoder | OwnEncoder | JoinedEncoders
        if isinstance(policy, SquashedGaussian):
            settings = policy.settings
            self.encoder = policy.make_full_encoder()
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

    static = True

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.critics = nn.ModuleList(policy.make_critic() for _ in range(2))

    def forward(self, obs: Tree, action: Tensor) -> Tensor:
        values = (each(own_copy(obs), action) for each in self.critics)
        return torch.stack([value.reshape(len(action)) for value in values])


class SAC(OffPolicyAlgorithm):
    """Soft actor-critic. To change a loss, subclass it and override `loss` or `critic_loss`.

    Attributes:
        critics: Maps `(obs, action)` to two values, [2, N], for actions that lie in [-1, 1].
        target: The critics' target network.
    """

    Settings = SACSettings
    static = True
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
        device = self._runner.device
        low, high = (
            torch.tensor(b, device=device).float().flatten() for b in (space.low, space.high)
        )
        self._middle = (high + low) / 2
        self._half_range = ((high - low) / 2).clamp(min=1e-8)
        has_own = hasattr(policy, "make_critic")
        self.critics = (OwnCritics(policy) if has_own else Critics(policy, len(low))).to(device)
        self.target = copy.deepcopy(self.critics).requires_grad_(False).eval()
        start = torch.tensor(math.log(settings.initial_temperature), device=device)
        self.log_temperature = nn.ParameterList([start])
        self.critic_optimizer = self.make_optimizer(self.critics)
        self.temperature_optimizer = self.make_optimizer(self.log_temperature)
        entropy = settings.target_entropy
        self._target_entropy = -len(low) if entropy is None else entropy
        self._target_mover = TargetMover(self.target, self.critics)

    def sample_options(self) -> dict[str, Any]:
        return self._of_transitions(super().sample_options())

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Returns the critics' loss on a batch of [size, window, ...] windows, and its metrics.

        Its `obs` and `next_obs` are [size, 1, ...]: those at the window's two ends.
        The metric "priority" has each window's error, which goes back to the table.
        """
        steps = n_step(batch, self.settings.gamma)
        with torch.no_grad(), as_when_acting(self.policy):
            action, log_density = self._draw(steps.next_obs)
            next_value = self.target(steps.next_obs, action).amin(0)
            soft_value = next_value - self._temperature() * log_density
            target = steps.reward + steps.discount * soft_value
        errors = self.critics(own_copy(steps.obs), self.to_unit(steps.action)) - target
        loss = errors.square().mean(0).dot(steps.loss_weight)
        priority = errors.detach().abs().mean(0) * batch.info.mask[:, 0]
        return loss, {"value_loss": loss, PRIORITY: priority}

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Returns the policy's loss on the same batch, after the critics' step, and its metrics.

        Pass the metrics on, since the temperature is learnt from "entropy".
        """
        obs, loss_weight = first_steps(batch)
        temperature = self._temperature()
        action, log_density = self._draw(obs)
        soft_value = self.critics(own_copy(obs), action).amin(0) - temperature * log_density
        loss = -soft_value.dot(loss_weight)
        entropy = -log_density.detach().mean()
        return loss, {"policy_loss": loss, "entropy": entropy, "temperature": temperature}

    def step(self, batch: Batch) -> Metrics:
        """Trains the critics, the policy and the temperature in turn, and moves the target."""
        critic_loss, critic_metrics = loss_and_metrics(self.critic_loss(batch))
        self.critic_optimizer.step(critic_loss)
        loss, metrics = loss_and_metrics(self.loss(batch))
        self.optimizer.step(loss)
        surplus = needed_metric(metrics, "entropy", "the temperature") - self._target_entropy
        self.temperature_optimizer.step(self.log_temperature[0] * surplus)
        self._target_mover.move(self.settings.tau)
        return critic_metrics | metrics

    def _begin_update(self, batch: Batch) -> None:
        if isinstance(self.critics, Critics):
            with common_statistics(self.critics.encoder):
                self.critics.encoder.observe(first_steps(batch)[0])
        self._target_mover.copy_buffers()

    def _let_fresh_critics_catch_up(self, job: Job) -> None:
        steps = self._steps_to_hold(job, needed=_BACKUPS_TO_CATCH_UP / self.settings.tau)
        self.optimizer.hold(steps)
        self.temperature_optimizer.hold(steps)
        # Critics that saw only a good policy's actions would overrate others, and lead it astray.
        if isinstance(self.policy, SquashedGaussian):
            self.policy.reset_noise(_LOG_STD_TO_CATCH_UP)

    def _temperature(self) -> Tensor:
        temperature: Tensor = self.log_temperature[0].detach().exp()
        return temperature

    def to_unit(self, action: Tensor) -> Tensor:
        """Returns recorded actions as `draw` gives them: [N, size], in [-1, 1]."""
        return ((action.reshape(len(action), -1) - self._middle) / self._half_range).float()

    def _draw(self, obs: Tree) -> tuple[Tensor, Tensor]:
        """Calls the policy's `draw`, and refuses shapes that would broadcast into a wrong loss."""
        action, log_density = self.policy.draw(own_copy(obs))
        if action.shape[1:] != self._middle.shape or log_density.shape != action.shape[:1]:
            raise MillpondError(
                f"draw() must return actions [N, {len(self._middle)}] and log-densities [N], not "
                f"{list(action.shape)} and {list(log_density.shape)}"
            )
        return action, log_density
