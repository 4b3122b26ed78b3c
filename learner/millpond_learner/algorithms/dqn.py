"""Double DQN (van Hasselt et al. 2016) on prioritized n-step windows, as Ape-X trains it.

A network with a core is trained on every step of a window instead, as R2D2 does.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy, has_state
from millpond_core.policies.modes import as_when_acting, is_built_in, own_copy
from millpond_core.policies.q_network import QNetwork
from millpond_core.tensors.convert import where_lanes
from millpond_learner.algorithms.off_policy import OffPolicyAlgorithm, Outcome, TargetMover
from millpond_learner.fast_cpu import td
from millpond_learner.maths.n_step import n_step
from millpond_learner.maths.sequences import (
    Sequences,
    as_sequences,
    n_step_targets,
    sequence_priority,
)
from millpond_learner.settings import DQNSettings

_USUAL_N_STEPS = 5


class DQN(OffPolicyAlgorithm):
    Settings = DQNSettings
    settings: DQNSettings
    policy: Any

    def __init__(self, policy: Policy, settings: DQNSettings) -> None:
        self._is_recurrent = has_state(policy.initial_state(1))
        if not hasattr(policy, "q_values") or (
            self._is_recurrent and not isinstance(policy, QNetwork)
        ):
            raise ConfigError(
                'dqn needs a policy with q_values(obs) and no state, as "q-network", which can '
                "also have a core"
            )
        if not isinstance(policy.action_space, Discrete):
            raise ConfigError(f"dqn needs Discrete actions, not {policy.action_space}")
        super().__init__(policy, settings)
        self._target: Any = copy.deepcopy(policy).requires_grad_(False).eval()
        self._target_mover = TargetMover(self._target, policy, is_built_in(policy))
        self._direct = None
        if td.fits(policy) and not settings.compile:
            self._direct = td.DirectDQN(policy, self._target, self._optimizer)

    def learn_from_fetch(self, drawn: Batch) -> Iterator[Outcome]:
        self._target_mover.start_fetch()
        if self._direct is None:
            yield from super().learn_from_fetch(drawn)
            return
        for steps in td.n_step(drawn, self.settings, self._direct.features):
            errors, metrics = self._direct.learn(steps, self.settings.tau)
            yield torch.from_numpy(steps.key), torch.from_numpy(errors), metrics

    def learn(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        errors, loss, value = (self._on_sequences if self._is_recurrent else self._on_steps)(batch)
        self._target_mover.move(self.settings.tau)
        return errors, {"value_loss": loss, "value": value}

    def _on_steps(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Takes a step. Returns each window's error, the loss, and the mean action value."""
        steps = n_step(batch, self.settings.gamma)
        # Only the value that is trained is computed in training mode.
        with torch.no_grad(), as_when_acting(self.policy):
            next_obs = own_copy(self.policy, steps.next_obs)
            best = self.policy.q_values(next_obs).argmax(1, keepdim=True)
            next_value = self._target.q_values(steps.next_obs).gather(1, best).squeeze(1)
            target = steps.reward + steps.discount * next_value
        choice = steps.action.long()[:, None] - int(self.policy.action_space.start)
        value = self.policy.q_values(steps.obs).gather(1, choice).squeeze(1)
        # Huber's loss would tend to the median target, and so play down rare bad outcomes.
        loss = (value - target).square().dot(steps.loss_weight) / 2
        self._optimizer.step(loss)
        return (value - target).abs() * batch.info.mask[:, 0], loss, value.mean()

    def _on_sequences(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Does what `_on_steps` does, for a network with a core."""
        settings = self.settings
        steps = as_sequences(batch, settings.burn_in, settings.gamma)
        values = self._unrolled(self.policy, steps, batch.info.state)
        with torch.no_grad():
            best = values[1:].argmax(2, keepdim=True)
            next_values = self._unrolled(self._target, steps, batch.info.state)[1:]
            next_value = next_values.gather(2, best).squeeze(2)
            target = n_step_targets(steps, next_value, settings.n_steps or _USUAL_N_STEPS)
        choice = (steps.action.long() - int(self.policy.action_space.start)) * steps.mask
        value = values[:-1].gather(2, choice[..., None]).squeeze(2)
        errors = (value - target).where(steps.mask, 0)
        count = steps.mask.sum().clamp(min=1)
        loss = errors.square().sum(0).dot(batch.info.weight) / count / 2
        self._optimizer.step(loss, weight=steps.mask.sum())
        mean_value = value.where(steps.mask, 0).sum() / count
        return sequence_priority(errors, steps.mask), loss, mean_value

    def _unrolled(self, network: QNetwork, steps: Sequences, state: Tree) -> Tensor:
        """Returns the action values of `steps.trained`. No gradient flows into the burn-in."""
        if self.settings.burn_in:
            with torch.no_grad():
                _, warmed = network.unroll(*steps.warm_up, state)
            state = where_lanes(steps.burns_in, warmed, state)
        return network.unroll(*steps.trained, state)[0]
