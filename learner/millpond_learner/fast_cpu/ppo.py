"""PPO's gradients for a small network on a CPU, worked out without autograd.

For such a network, recording and replaying the graph costs twice what the arithmetic does. The loss
is that of `algorithms/ppo.py`, and a test holds the two to the same weights.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from millpond_core.data.arrays import Array
from millpond_core.data.batch import Batch
from millpond_core.policies.actor_critic import ActorCritic
from millpond_core.policies.base import Policy
from millpond_core.policies.heads import Categoricals, Gaussian
from millpond_core.policies.modes import is_built_in
from millpond_learner import ranks
from millpond_learner.fast_cpu.tower import DirectTower
from millpond_learner.settings import PPOSettings

T = TypeVar("T")

_LEAST_PARALLEL_ROWS = 2048
"""Where torch has one thread, the critic of a minibatch this large gets a thread of its own.

That thread sleeps when it has no work. So unlike a second one of torch's, which spins, it can share
a core with an actor's process.
"""


class _Scores(NamedTuple):
    """What an action distribution says of N actions.

    Attributes:
        log_prob: [N].
        entropy: [N].
        backward: Maps the loss's gradients in those two to its gradient in the actor's output.
    """

    log_prob: Array
    entropy: Array
    backward: Callable[[Array, Array], Array]


_Distribution = Callable[[Array, Array], _Scores]
"""Scores actions, given the actor's output and then the actions."""


def fits(policy: Policy) -> bool:
    """Tells whether this is the built-in policy, with only two towers and a plain head to learn."""
    if type(policy) is not ActorCritic or policy.critic is None or not is_built_in(policy):
        return False
    head = policy.head
    is_categorical = isinstance(head, Categoricals) and head.used is None
    is_plain = isinstance(head, Gaussian) or (is_categorical and not policy.masks_actions)
    covered = {*policy.actor.parameters(), *policy.critic.parameters(), *head.parameters()}
    return (
        is_plain
        and {*policy.parameters()} == covered
        and all(
            p.is_cpu and p.dtype == torch.float32 and p.requires_grad and p.is_contiguous()
            for p in policy.parameters()
        )
    )


def minibatch_losses(
    policy: Any, batch: Batch, settings: PPOSettings, gradients: Mapping[Tensor, Tensor]
) -> Iterator[tuple[float, dict[str, float], int]]:
    """Yields the loss, the metrics and the unmasked steps of each minibatch of each epoch.

    Before each yield, it overwrites `gradients` with that loss's gradient for each parameter.
    """
    info = batch.info
    with torch.no_grad():
        features = policy.encoder(batch["obs"]).numpy()
        critic_features = None
        if policy.critic_encoder:
            critic_features = np.hstack([features, policy.critic_encoder(batch["obs"]).numpy()])

    actor = DirectTower(policy.actor, gradients)
    critic = DirectTower(policy.critic, gradients)
    head = policy.head
    distribution: _Distribution
    if isinstance(head, Gaussian):
        log_std = head.log_std.detach().numpy()
        distribution = partial(_normal, log_std, gradients[head.log_std].numpy())
        actions = head.to_unit(batch["action"]).numpy()
    else:
        distribution = _categorical
        actions = (batch["action"].reshape(len(features), -1) - head.start).numpy()

    log_prob_before, old_value = batch["log_prob"], batch["value"]
    if settings.desired_kl is not None:  # Moves are then measured from the policy as it is now.
        seen = features if critic_features is None else critic_features
        values = _start_critic_work(partial(critic.forward, seen), len(seen), settings)
        with np.errstate(all="ignore"):
            before = distribution(actor.forward(features), actions).log_prob
        log_prob_before, old_value = torch.from_numpy(before), torch.from_numpy(values()[:, 0])
    # One array, so that one call picks a minibatch from all of these.
    columns = batch["log_prob"], log_prob_before, old_value, info.advantage, info.returns, info.mask
    recorded = torch.stack([column.float() for column in columns]).numpy()

    for _ in range(settings.epochs):
        for part in ranks.shuffled_parts(len(features), settings.minibatch_size):
            # A rank with no share of a minibatch goes through the motions, on one masked step.
            index = part.numpy() if len(part) else np.zeros(1, np.int64)
            own = recorded.take(index, 1)
            own[-1] *= len(part) > 0
            rows = features.take(index, 0)
            critic_rows = rows if critic_features is None else critic_features.take(index, 0)
            with np.errstate(all="ignore"):
                result = _forward_and_backward(
                    actor,
                    critic,
                    distribution,
                    settings,
                    features=rows,
                    critic_features=critic_rows,
                    actions=actions.take(index, 0),
                    recorded=own,
                )
            yield *result, int(np.count_nonzero(own[-1]))


def _forward_and_backward(
    actor: DirectTower,
    critic: DirectTower,
    distribution: _Distribution,
    settings: PPOSettings,
    features: Array,
    critic_features: Array,
    actions: Array,
    recorded: Array,
) -> tuple[float, dict[str, float]]:
    """Returns one minibatch's loss and metrics, and leaves its gradients in the towers' buffers.

    Each tower's backward pass follows its forward pass at once, while its rows are in the cache.
    """
    old_log_prob, log_prob_before, old_value, advantage, returns, mask = recorded
    loss_weight = mask / max(int(np.count_nonzero(mask)), 1)
    fit_critic = partial(
        _critic_pass, critic, settings, critic_features, old_value, returns, loss_weight
    )
    value_loss = _start_critic_work(fit_critic, len(mask), settings)

    scores = distribution(actor.forward(features), actions)
    log_ratio = np.where(mask, scores.log_prob - old_log_prob, 0)
    ratio = np.exp(log_ratio)
    surrogate = ratio * advantage
    clipped = ratio.clip(1 - settings.clip, 1 + settings.clip) * advantage
    log_prob_grad = -loss_weight * surrogate * (surrogate <= clipped)
    entropy_grad = -settings.entropy_coef * loss_weight
    actor.backward(scores.backward(log_prob_grad, entropy_grad))

    metrics = {
        "policy_loss": -float(np.minimum(surrogate, clipped).dot(loss_weight)),
        "value_loss": value_loss(),
        "entropy": float(scores.entropy.dot(loss_weight)),
        "kl": float((np.expm1(log_ratio) - log_ratio).dot(loss_weight)),
    }
    if settings.desired_kl is not None:
        moved = np.where(mask, scores.log_prob - log_prob_before, 0)
        metrics["update_kl"] = float((np.expm1(moved) - moved).dot(loss_weight))
    loss = (
        metrics["policy_loss"]
        + settings.value_coef * metrics["value_loss"]
        - settings.entropy_coef * metrics["entropy"]
    )
    return loss, metrics


def _critic_pass(
    critic: DirectTower,
    settings: PPOSettings,
    features: Array,
    old_value: Array,
    returns: Array,
    loss_weight: Array,
) -> float:
    """Returns the value loss, and leaves its gradients in the critic's buffers."""
    value = critic.forward(features)[:, 0]
    error = value - returns
    squared_error = error**2
    if (reach := settings.value_clip) is not None:
        clipped_squared_error = (value.clip(old_value - reach, old_value + reach) - returns) ** 2
        error = error * (squared_error >= clipped_squared_error)
        squared_error = np.maximum(squared_error, clipped_squared_error)
    critic.backward((2 * settings.value_coef * loss_weight * error)[:, None])
    return float(squared_error.dot(loss_weight))


def _start_critic_work(work: Callable[[], T], rows: int, settings: PPOSettings) -> Callable[[], T]:
    """Starts the critic's work on its own thread, if that pays. Returns what gives the result."""
    quietly = np.errstate(all="ignore")(work)
    if rows >= _LEAST_PARALLEL_ROWS and settings.threads != 1 and torch.get_num_threads() == 1:
        return _critic_thread().submit(quietly).result
    return quietly


@cache
def _critic_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "millpond-critic")


def _categorical(output: Array, actions: Array) -> _Scores:
    """Scores [N, choices] actions, where each choice has the same number of options."""
    # The logits are [options, N, choices], because NumPy is slow to reduce a short last axis.
    logits = output.reshape(len(output), actions.shape[1], -1).transpose(2, 0, 1).copy()
    logits -= logits.max(0)
    log_p = logits - np.log(np.exp(logits).sum(0))
    p = np.exp(log_p)
    chosen = np.arange(len(logits))[:, None, None] == actions
    entropies = -(p * log_p).sum(0)

    def backward(log_prob_grad: Array, entropy_grad: Array) -> Array:
        gradient = log_prob_grad[:, None] * (chosen - p)
        gradient = gradient - entropy_grad[:, None] * p * (log_p + entropies)
        return np.asarray(gradient.transpose(1, 2, 0).reshape(output.shape))

    return _Scores((log_p * chosen).sum(0).sum(1), entropies.sum(1), backward)


def _normal(log_std: Array, log_std_grad: Array, output: Array, actions: Array) -> _Scores:
    """Scores [N, size] actions. Its `backward` also overwrites `log_std_grad`."""
    inverse_std = np.exp(-log_std)
    noise = (actions.astype(np.float32) - output) * inverse_std
    log_peak = np.log(inverse_std).sum() - np.float32(0.5 * np.log(2 * np.pi) * len(log_std))

    def backward(log_prob_grad: Array, entropy_grad: Array) -> Array:
        log_std_grad[:] = (log_prob_grad[:, None] * (noise**2 - 1)).sum(0) + entropy_grad.sum()
        return np.asarray(log_prob_grad[:, None] * noise * inverse_std)

    log_prob = log_peak - 0.5 * (noise**2).sum(1)
    entropy = np.full(len(output), len(log_std) / 2 - log_peak)
    return _Scores(log_prob, entropy, backward)
