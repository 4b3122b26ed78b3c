"""DQN's and SAC's steps for a small network on a CPU, worked out without autograd.

The losses are those of `algorithms/dqn.py` and `algorithms/sac.py`, and tests hold them to the same
weights.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from millpond_core.data.arrays import Array, to_numpy
from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree, map_tree
from millpond_core.errors import MillpondError
from millpond_core.policies.base import Policy
from millpond_core.policies.fast_features import Features, features_of, has_one_plain_tower
from millpond_core.policies.fast_layers import Layers
from millpond_core.policies.squashed_gaussian import LOG_STD_RANGE
from millpond_core.tensors.kernel import kernel
from millpond_learner.fast_cpu.tower import DirectTower
from millpond_learner.settings import TDSettings


class Stepper(Protocol):
    """What this module needs of an `Optimizer`."""

    def gradient_buffers(self) -> dict[torch.Tensor, torch.Tensor]: ...
    def step_from_buffers(self, loss: float, weight: float = 1.0) -> None: ...


class Steps(NamedTuple):
    """Is `Transitions` of `maths/n_step.py` as arrays, with features in place of observations.

    `key` names each window, and `mask` is that of its first step.
    """

    features: Array
    action: Array
    reward: Array
    discount: Array
    next_features: Array
    loss_weight: Array
    mask: Array
    key: Array


def fits(policy: Policy) -> bool:
    """Tells whether `DirectDQN` or `DirectSAC` can train this policy."""
    return has_one_plain_tower(policy)


def n_step(batch: Batch, settings: TDSettings, features: Features) -> Iterator[Steps]:
    """Does what `maths/n_step.py` does for a whole fetch, and deals that out into its batches."""
    mask = batch.info.mask.numpy()
    if batch["reward"].shape != mask.shape:
        raise MillpondError('field "reward" must be one number a step for this algorithm')
    ticks = batch["ticks"].numpy() if "ticks" in batch else np.ones(mask.shape, np.int32)
    rewards = batch["reward"].numpy()
    terminated = batch["terminated"].numpy()
    reward, discount = np.zeros((2, len(mask)), np.float32)
    last_row = np.empty(len(mask), np.int64)
    bootstraps = np.empty(len(mask), bool)
    _discount(
        rewards, terminated, mask, ticks, settings.gamma, reward, discount, last_row, bootstraps
    )
    no_bootstrap = np.flatnonzero(~bootstraps)
    obs = map_tree(lambda leaf: to_numpy(leaf)[:, 0], batch["obs"])

    def next_obs(following: Any, first: Array) -> Array:
        chosen: Array = to_numpy(following).reshape(mask.size, *first.shape[1:]).take(last_row, 0)
        chosen[no_bootstrap] = first[no_bootstrap]
        return chosen

    whole = Steps(
        features=features(obs),
        action=batch["action"].numpy()[:, 0],
        reward=reward,
        discount=discount,
        next_features=features(map_tree(next_obs, batch["next_obs"], obs)),
        loss_weight=batch.info.weight.numpy() * mask[:, 0],
        mask=mask[:, 0],
        key=batch.info.key.numpy(),
    )
    count = settings.batches_per_fetch
    for hand in range(count):
        dealt = Steps(*[each[hand::count] for each in whole])
        dealt.loss_weight[:] /= len(dealt.key)
        yield dealt


class DirectDQN:
    """Trains a `QNetwork` towards a target network, which follows it."""

    def __init__(self, policy: Any, target: Any, optimizer: Stepper) -> None:
        self._optimizer = optimizer
        self._space = policy.action_space
        self.features = features_of(policy.encoder)
        self._tower = DirectTower.of(policy.tower, optimizer.gradient_buffers())
        self._target = Layers.of(target.tower)

    @np.errstate(all="ignore")
    def learn(self, steps: Steps, tau: float) -> tuple[Array, dict[str, float]]:
        """Takes a step, and moves the target. Returns each window's error, and the metrics."""
        choice = steps.action.astype(np.int64) - self._space.start
        next_output = self._tower.layers.forward(steps.next_features)
        target_output = self._target.forward(steps.next_features)
        output = self._tower.forward(steps.features)
        errors = np.empty(len(output), np.float32)
        output_grad = np.empty_like(output)
        are_actions_valid, loss, mean_value = _double_q_loss(
            output,
            next_output,
            target_output,
            choice,
            steps.reward,
            steps.discount,
            steps.loss_weight,
            errors,
            output_grad,
        )
        if not are_actions_valid:
            raise MillpondError(f"the table has an action that is not in {self._space}")
        self._tower.backward(output_grad)
        self._optimizer.step_from_buffers(loss)
        self._target.move_towards(self._tower.layers, tau)
        return errors * steps.mask, {"value_loss": loss, "value": mean_value}


class _Draw(NamedTuple):
    """Actions in [-1, 1] with their log-densities, and what their gradient needs."""

    action: Array
    log_density: Array
    deviation: Array  # This is how far each was from its mean, before it was squashed.
    is_unclamped: Array


class DirectSAC:
    """Trains a `SquashedGaussian` and two critics, whose targets follow them."""

    def __init__(
        self, policy: Any, critics: Any, target: Any, optimizer: Stepper, critic_optimizer: Stepper
    ) -> None:
        self._optimizer = optimizer
        self._critic_optimizer = critic_optimizer
        self._encoders = features_of(policy.encoder), features_of(critics.encoder)
        self._width = policy.encoder.width
        self._actor = DirectTower.of(policy.tower, optimizer.gradient_buffers())
        buffers = critic_optimizer.gradient_buffers()
        self._critics = [DirectTower.of(tower, buffers) for tower in critics.towers]
        self._targets = [Layers.of(tower) for tower in target.towers]

    def features(self, obs: Tree) -> Array:
        """Returns the policy's features, and after those the critics'."""
        return np.hstack([encode(obs) for encode in self._encoders])

    @np.errstate(all="ignore")
    def learn(self, steps: Steps, temperature: float, tau: float) -> tuple[Array, dict[str, float]]:
        """Takes a step of each, from actions in [-1, 1]. Returns the errors, and the metrics."""
        features = steps.features[:, self._width :]
        errors, value_loss = self._fit_critics(steps, features, temperature)
        policy_metrics = self._improve_policy(steps, features, temperature)
        for target, critic in zip(self._targets, self._critics, strict=True):
            target.move_towards(critic.layers, tau)
        return errors * steps.mask, {"value_loss": value_loss, **policy_metrics}

    def _fit_critics(
        self, steps: Steps, features: Array, temperature: float
    ) -> tuple[Array, float]:
        drawn = self._draw(steps.next_features)
        rows = np.hstack([steps.next_features[:, self._width :], drawn.action])
        next_value = np.minimum(*(each.forward(rows)[:, 0] for each in self._targets))
        target = steps.reward + steps.discount * (next_value - temperature * drawn.log_density)
        rows = np.hstack([features, steps.action])
        errors = []
        for critic in self._critics:
            errors.append(critic.forward(rows)[:, 0] - target)
            critic.backward((errors[-1] * steps.loss_weight)[:, None])
        first, second = errors
        loss = float((np.square(first) + np.square(second)).dot(steps.loss_weight)) / 2
        self._critic_optimizer.step_from_buffers(loss)
        return (abs(first) + abs(second)) / 2, loss

    def _improve_policy(
        self, steps: Steps, features: Array, temperature: float
    ) -> dict[str, float]:
        drawn = self._draw(steps.features)
        rows = np.hstack([features, drawn.action])
        first, second = (critic.forward(rows) for critic in self._critics)
        soft_value = np.minimum(first, second)[:, 0] - temperature * drawn.log_density
        loss = -float(soft_value.dot(steps.loss_weight))

        # The lower critic passes its gradient on to the action. Equal ones share it.
        weight = steps.loss_weight[:, None]
        first_share = (np.sign(second - first) + 1) / 2
        rows_grad = self._critics[0].input_gradient(-weight * first_share)
        rows_grad += self._critics[1].input_gradient(-weight * (1 - first_share))
        action_grad = rows_grad[:, features.shape[1] :]
        # The log-density has -log(1 - tanh(x) ** 2), whose slope in x is 2 tanh(x), and -log_std.
        density_grad = temperature * weight
        mean_grad = action_grad * (1 - np.square(drawn.action)) + 2 * density_grad * drawn.action
        log_std_grad = (mean_grad * drawn.deviation - density_grad) * drawn.is_unclamped
        self._actor.backward(np.hstack([mean_grad, log_std_grad]))
        self._optimizer.step_from_buffers(loss)
        return {"policy_loss": loss, "entropy": -float(drawn.log_density.mean())}

    def _draw(self, features: Array) -> _Draw:
        output = self._actor.forward(features[:, : self._width].copy())
        size = output.shape[1] // 2
        mean, unclamped = output[:, :size], output[:, size:]
        log_std = unclamped.clip(*LOG_STD_RANGE)
        noise = torch.randn_like(torch.from_numpy(mean)).numpy()
        deviation = noise * np.exp(log_std)
        drawn = mean + deviation
        # This is log(1 - tanh(drawn) ** 2), in a form that stays finite.
        log_jacobian = 2 * (math.log(2) - drawn - np.logaddexp(0, -2 * drawn))
        log_density = -np.square(noise) / 2 - log_std - math.log(2 * math.pi) / 2 - log_jacobian
        return _Draw(np.tanh(drawn), log_density.sum(1), deviation, log_std == unclamped)


@kernel
def _action_value(output: Array, action: int) -> float:
    """Is the dueling head: the first output, plus the action's own, less the mean of those."""
    return float(output[0] + output[1 + action] - output[1:].mean())


@kernel
def _double_q_loss(
    output: Array,
    next_output: Array,
    target_output: Array,
    choice: Array,
    reward: Array,
    discount: Array,
    loss_weight: Array,
    errors: Array,
    output_grad: Array,
) -> tuple[bool, float, float]:
    """Fills in each window's absolute error, and the loss's gradient in `output`.

    The three outputs are [N, 1 + actions]. It returns whether every choice is one of those actions,
    the loss, and the mean value of the choices.
    """
    windows = len(output)
    actions = output.shape[1] - 1
    loss = 0.0
    total_value = 0.0
    for window in range(windows):
        if not 0 <= choice[window] < actions:
            return False, 0.0, 0.0
        best = int(next_output[window, 1:].argmax())
        target = reward[window] + discount[window] * _action_value(target_output[window], best)
        value = _action_value(output[window], choice[window])
        error = np.float32(value - target)
        errors[window] = abs(error)
        loss += error * error * loss_weight[window] / 2
        total_value += value
        value_grad = error * loss_weight[window]
        output_grad[window, 0] = value_grad
        output_grad[window, 1:] = -value_grad / actions
        output_grad[window, 1 + choice[window]] += value_grad
    return True, loss, total_value / windows


@kernel
def _discount(
    rewards: Array,
    terminated: Array,
    mask: Array,
    ticks: Array,
    gamma: float,
    total: Array,
    discount: Array,
    last_row: Array,
    bootstraps: Array,
) -> None:
    """Adds each window's discounted rewards to `total`, and fills in the `discount` after them.

    It also fills in each window's last step, as window * length + t, and whether it bootstraps.
    """
    windows, length = mask.shape
    for window in range(windows):
        decay = 1.0
        steps = 0
        has_terminated = False
        for t in range(length):
            if mask[window, t]:
                total[window] += decay * rewards[window, t]
                decay *= gamma ** ticks[window, t]
                steps += 1
                has_terminated |= terminated[window, t]
        discount[window] = 0.0 if has_terminated else decay
        last_row[window] = window * length + max(steps - 1, 0)
        bootstraps[window] = mask[window, 0] and not has_terminated
