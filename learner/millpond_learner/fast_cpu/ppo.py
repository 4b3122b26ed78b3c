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
from millpond_core.policies.base import Policy
from millpond_core.policies.fast_features import features_of, has_two_plain_towers
from millpond_core.policies.heads import Gaussian
from millpond_learner import ranks
from millpond_learner.fast_cpu import ppo_terms
from millpond_learner.fast_cpu.ppo_terms import Recorded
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
    """Tells whether `minibatch_losses` can train this policy."""
    return has_two_plain_towers(policy)


def minibatch_losses(
    policy: Any, batch: Batch, settings: PPOSettings, gradients: Mapping[Tensor, Tensor]
) -> Iterator[tuple[float, dict[str, float], int]]:
    """Yields the loss, the metrics and the unmasked steps of each minibatch of each epoch.

    Before each yield, it overwrites `gradients` with that loss's gradient for each parameter.
    """
    features = features_of(policy.encoder)(batch["obs"])
    critic_features = None
    if policy.critic_encoder:
        critic_features = np.hstack([features, features_of(policy.critic_encoder)(batch["obs"])])

    actor = DirectTower.of(policy.actor, gradients)
    critic = DirectTower.of(policy.critic, gradients)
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
    recorded = ppo_terms.RecordedBatch(batch, log_prob_before, old_value)

    for _ in range(settings.epochs):
        for part in ranks.shuffled_parts(len(features), settings.minibatch_size):
            picked, steps = recorded.pick(part)
            index = part.rows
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
                    recorded=picked,
                )
            yield *result, steps


def _forward_and_backward(
    actor: DirectTower,
    critic: DirectTower,
    distribution: _Distribution,
    settings: PPOSettings,
    features: Array,
    critic_features: Array,
    actions: Array,
    recorded: Recorded,
) -> tuple[float, dict[str, float]]:
    """Returns one minibatch's loss and metrics, and leaves its gradients in the towers' buffers.

    Each tower's backward pass follows its forward pass at once, while its rows are in the cache.
    """

    def fit_critic() -> float:
        value = critic.forward(critic_features)[:, 0]
        loss, value_grad = ppo_terms.value_terms(value, recorded, settings)
        critic.backward(value_grad[:, None])
        return loss

    value_loss = _start_critic_work(fit_critic, len(features), settings)
    scores = distribution(actor.forward(features), actions)
    metrics, *gradients = ppo_terms.policy_terms(
        scores.log_prob, scores.entropy, recorded, settings
    )
    actor.backward(scores.backward(*gradients))
    metrics["value_loss"] = value_loss()
    return ppo_terms.total_loss(metrics, settings), metrics


def _start_critic_work(work: Callable[[], T], rows: int, settings: PPOSettings) -> Callable[[], T]:
    """Starts the critic's work on its own thread, if that pays. Returns what gives the result."""
    if rows >= _LEAST_PARALLEL_ROWS and settings.threads != 1 and torch.get_num_threads() == 1:
        return _critic_thread().submit(np.errstate(all="ignore")(work)).result
    return work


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
