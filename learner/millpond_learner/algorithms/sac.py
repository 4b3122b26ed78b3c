"""Soft actor-critic, with a learnt temperature (Haarnoja et al. 2018)."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.base import Policy, has_state
from millpond_core.policies.builtin.squashed_gaussian import SquashedGaussian
from millpond_core.policies.networks.modes import as_when_acting, own_copy
from millpond_learner.algorithms.critics import Critics, OwnCritics
from millpond_learner.algorithms.gradient import Minibatches, loss_and_metrics, needed_metric
from millpond_learner.algorithms.off_policy import TargetMover, TDAlgorithm
from millpond_learner.algorithms.outcomes import PRIORITY, Metrics, Outcome, outcome_of
from millpond_learner.maths.batches import minibatch
from millpond_learner.maths.n_step import first_steps, n_step
from millpond_learner.maths.values import values_and_losses
from millpond_learner.ranks.distributed import common_statistics
from millpond_learner.settings import Job, SACSettings

_BACKUPS_TO_CATCH_UP = 20  # The target network takes in one backup in about 1 / tau steps.
_LOG_STD_TO_CATCH_UP = 1.0  # Actors explore with this noise while fresh critics catch up.


class SAC(TDAlgorithm):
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
        has_own = hasattr(policy, "make_critic")
        super().__init__(policy, settings, has_bins=bool(settings.value_bins) and not has_own)
        device = self._runner.device
        low, high = (
            torch.tensor(b, device=device).float().flatten() for b in (space.low, space.high)
        )
        self._middle = (high + low) / 2
        self._half_range = ((high - low) / 2).clamp(min=1e-8)
        self.critics = OwnCritics(policy) if has_own else Critics(policy, len(low), settings)
        self.critics.to(device)
        self.target = copy.deepcopy(self.critics).requires_grad_(False).eval()
        start = torch.tensor(math.log(settings.initial_temperature), device=device)
        self.log_temperature = nn.ParameterList([start])
        self.critic_optimizer = self.make_optimizer(self.critics)
        self.temperature_optimizer = self.make_optimizer(self.log_temperature)
        entropy = settings.target_entropy
        self._target_entropy = (
            settings.entropy_per_action * len(low) if entropy is None else entropy
        )
        self._target_mover = TargetMover(self.target, self.critics)
        self._step_numbers = itertools.count()  # They start anew with each update.

    def sample_options(self) -> dict[str, Any]:
        return self._of_transitions(super().sample_options())

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Returns the critics' loss on a batch of [size, window, ...] windows, and its metrics.

        Its `obs` and `next_obs` are [size, 1, ...]: those at the window's two ends.
        The metric "priority" has each window's error, which goes back to the table.
        """
        steps = n_step(self._scaled(batch), self.settings.gamma)
        with torch.no_grad(), as_when_acting(self.policy):
            action, log_density = self._draw(steps.next_obs)
            next_value = self.target(steps.next_obs, action).amin(0)
            soft_value = next_value - self._temperature() * log_density
            target = steps.reward + steps.discount * soft_value
        outputs = self.critics.outputs(own_copy(steps.obs), self.to_unit(steps.action))
        values, losses = values_and_losses(outputs, target)
        loss = losses.mean(0).dot(steps.loss_weight)
        priority = (values.detach() - target).abs().mean(0) * batch.info.mask[:, 0]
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
        """Trains the critics, the policy and the temperature in turn.

        It takes one gradient step in every `policy_every`, and `critic_step` takes the others.
        """
        critic_metrics = self.critic_step(batch)
        loss, metrics = loss_and_metrics(self.loss(batch))
        self.optimizer.step(loss)
        surplus = needed_metric(metrics, "entropy", "the temperature") - self._target_entropy
        self.temperature_optimizer.step(self.log_temperature[0] * surplus)
        return critic_metrics | metrics

    def critic_step(self, batch: Batch) -> Metrics:
        """Trains the critics alone, and moves their target."""
        loss, metrics = loss_and_metrics(self.critic_loss(batch))
        self.critic_optimizer.step(loss)
        self._target_mover.move(self.settings.tau)
        return metrics

    def _steps_on(self, batch: Batch, minibatches: Minibatches) -> Iterator[Outcome]:
        every = self.settings.policy_every
        turns = ((rows, next(self._step_numbers) % every == 0) for rows in minibatches)
        return self._runner.repeat(self._whole_or_critic_step, batch, turns)

    def _whole_or_critic_step(self, batch: Batch, turn: tuple[Tensor | None, bool]) -> Outcome:
        rows, trains_policy = turn
        if trains_policy:
            return self._step_on(batch, rows)
        batch = batch if rows is None else minibatch(batch, rows)
        return outcome_of(self.critic_step(batch), batch)

    def _begin_update(self, batch: Batch) -> None:
        super()._begin_update(batch)
        self._step_numbers = itertools.count()
        if isinstance(self.critics, Critics):
            with common_statistics(self.critics.encoder):
                self.critics.encoder.observe(first_steps(batch)[0])
        self._target_mover.copy_buffers()

    def _let_fresh_critics_catch_up(self, job: Job) -> None:
        """Keeps a policy that came with `--from` still, until the new critics can judge it."""
        steps = self._steps_to_hold(job, needed=_BACKUPS_TO_CATCH_UP / self.settings.tau)
        for optimizer in (self.optimizer, self.temperature_optimizer):
            optimizer.hold(steps // self.settings.policy_every)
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
