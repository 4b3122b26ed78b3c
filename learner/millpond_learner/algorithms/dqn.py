"""Double DQN (van Hasselt et al. 2016) on prioritized n-step windows, as Ape-X trains it.

A network with a core is trained on every step of a window instead, as R2D2 does.
"""

import copy
from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy, has_state
from millpond_core.policies.builtin.q_network import QNetwork
from millpond_core.policies.networks.modes import as_when_acting, own_copy
from millpond_core.tensors.convert import where_lanes
from millpond_learner.algorithms.off_policy import TargetMover, TDAlgorithm
from millpond_learner.algorithms.outcomes import PRIORITY, Metrics
from millpond_learner.maths.n_step import n_step
from millpond_learner.maths.sequences import (
    Sequences,
    as_sequences,
    n_step_targets,
    sequence_priority,
    trained_steps,
)
from millpond_learner.maths.values import values_and_losses
from millpond_learner.settings import DQNSettings

_USUAL_N_STEPS = 5


class DQN(TDAlgorithm):
    """Double DQN, or with a core R2D2. To change its loss, subclass it and override `loss`.

    Attributes:
        target: The target network, which is a copy of the policy.
    """

    Settings = DQNSettings
    static = True
    settings: DQNSettings
    policy: Any

    def __init__(self, policy: Policy, settings: DQNSettings) -> None:
        is_recurrent = has_state(policy.initial_state(1))
        if not hasattr(policy, "q_values") or (is_recurrent and not isinstance(policy, QNetwork)):
            raise ConfigError(
                'dqn needs a policy with q_values(obs) and no state, as "q-network", which can '
                "also have a core"
            )
        if not isinstance(policy.action_space, Discrete):
            raise ConfigError(f"dqn needs Discrete actions, not {policy.action_space}")
        has_bins = isinstance(policy, QNetwork) and bool(policy.settings.value_bins)
        super().__init__(policy, settings, has_bins)
        self.target: Any = copy.deepcopy(policy).requires_grad_(False).eval()
        self._target_mover = TargetMover(self.target, policy)

    def sample_options(self) -> dict[str, Any]:
        options = super().sample_options()
        return options if self._is_recurrent else self._of_transitions(options)

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Returns the loss of a batch of [size, window, ...] windows, and its metrics.

        Without a core, `obs` and `next_obs` are [size, 1, ...]: those at the window's two ends.
        The metric "priority" has each window's error, which goes back to the table.
        """
        on_windows = self._on_sequences if self._is_recurrent else self._on_steps
        errors, loss, value = on_windows(self._scaled(batch))
        return loss, {"value_loss": loss, "value": value, PRIORITY: errors}

    def step(self, batch: Batch) -> Metrics:
        """Takes a gradient step, and moves the target network."""
        metrics = super().step(batch)
        self._target_mover.move(self.settings.tau)
        return metrics

    def _begin_update(self, batch: Batch) -> None:
        super()._begin_update(batch)
        self._target_mover.copy_buffers()

    def _explore_at_random_at_first(self) -> None:
        if isinstance(self.policy, QNetwork):
            self.policy.make_indifferent()
            self.target.make_indifferent()

    def _trained_steps(self, batch: Batch) -> Tensor:
        if self._is_recurrent:
            return trained_steps(batch, self.settings.burn_in)
        return torch.ones_like(batch.info.weight)  # The loss is a mean over all the windows.

    def _on_steps(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each window's error, the loss, and the mean action value."""
        steps = n_step(batch, self.settings.gamma)
        # Only the value that is trained is computed in training mode.
        with torch.no_grad(), as_when_acting(self.policy):
            best = self.policy.q_values(own_copy(steps.next_obs)).argmax(1, keepdim=True)
            next_value = self.target.q_values(steps.next_obs).gather(1, best).squeeze(1)
            target = steps.reward + steps.discount * next_value
        obs, policy = own_copy(steps.obs), self.policy
        outputs = policy.q_logits(obs) if self.reward_scale else policy.q_values(obs)[..., None]
        choice = steps.action.long() - int(policy.action_space.start)
        value, losses = values_and_losses(_of_choice(outputs, choice), target)
        errors = (value.detach() - target).abs() * batch.info.mask[:, 0]
        return errors, losses.dot(steps.loss_weight) / 2, value.detach().mean()

    def _on_sequences(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Does what `_on_steps` does, for a network with a core."""
        settings = self.settings
        steps = as_sequences(batch, settings.burn_in, settings.gamma)
        values, outputs = self._unrolled(self.policy, steps, batch.info.state)
        with torch.no_grad():
            best = values[1:].argmax(2, keepdim=True)
            next_values = self._unrolled(self.target, steps, batch.info.state)[0][1:]
            next_value = next_values.gather(2, best).squeeze(2)
            target = n_step_targets(steps, next_value, settings.n_steps or _USUAL_N_STEPS)
        choice = (steps.action.long() - int(self.policy.action_space.start)) * steps.mask
        chosen = _of_choice(outputs[:-1], choice).where(steps.mask[..., None], 0)
        value, losses = values_and_losses(chosen, target.where(steps.mask, 0))
        errors = (value - target).where(steps.mask, 0)
        count = steps.mask.sum().clamp(min=1)
        loss = losses.where(steps.mask, 0).sum(0).dot(batch.info.weight) / count / 2
        mean_value = value.where(steps.mask, 0).sum() / count
        return sequence_priority(errors, steps.mask), loss, mean_value

    def _unrolled(self, network: QNetwork, steps: Sequences, state: Tree) -> tuple[Tensor, Tensor]:
        """Returns the values and outputs of `steps.trained`. No gradient flows into the burn-in."""
        if self.settings.burn_in:
            with torch.no_grad():
                _, warmed = network.unroll(*steps.warm_up, state)
            state = where_lanes(steps.burns_in, warmed, state)
        return network.unroll_with_outputs(*steps.trained, state)[:2]


def _of_choice(outputs: Tensor, choice: Tensor) -> Tensor:
    """Takes the chosen action's part of [..., actions, bins] outputs."""
    index = choice[..., None, None].expand(*choice.shape, 1, outputs.shape[-1])
    return outputs.gather(-2, index).squeeze(-2)
