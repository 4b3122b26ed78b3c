"""PPO's gradient steps for a small network on a CPU, worked out without autograd.

There, recording and replaying the graph costs twice what the arithmetic does. The loss is that of
`PPO._loss`, and a test holds the two to the same weights.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from millpond_core.arrays import Array
from millpond_core.batch import Batch
from millpond_core.policies.actor_critic import ActorCritic
from millpond_core.policies.base import Policy
from millpond_core.policies.heads import Categoricals, Gaussian
from millpond_learner.direct_tower import DirectTower
from millpond_learner.optimizer import Optimizer
from millpond_learner.settings import PPOSettings

Scores = tuple[Array, Array, Callable[[Array, Array], Array]]
"""Log-probabilities, entropies, and the way from the loss's slopes in those to its slope in the
tower's output.
"""
Score = Callable[[Array, Array], Scores]


def fits(policy: Policy) -> bool:
    """Whether it is the built-in policy, with nothing to learn but two towers and a plain head."""
    if type(policy) is not ActorCritic or policy.critic is None:
        return False
    head, towers = policy.head, {*policy.actor.parameters(), *policy.critic.parameters()}
    choices = isinstance(head, Categoricals) and head.used is None and not policy._masked
    return (
        (choices or isinstance(head, Gaussian))
        and policy.critic_encoder is None
        and {*policy.parameters()} == towers | {*head.parameters()}
        and all(
            p.is_cpu and p.dtype == torch.float32 and p.requires_grad and p.is_contiguous()
            for p in policy.parameters()
        )
    )


def gradient_steps(
    policy: Any, batch: Batch, settings: PPOSettings, optimizer: Optimizer
) -> Iterator[tuple[dict[str, Any], Callable[[], None]]]:
    """For each minibatch, its figures and the step that it would take."""
    info, found = batch.info, optimizer.host_gradients()
    with torch.no_grad():
        features = policy.encoder(batch["obs"]).numpy()
    notes = batch["log_prob"], batch["value"], info.advantage, info.returns, info.mask
    numbers = torch.stack([each.float() for each in notes]).numpy()
    actions = batch["action"].reshape(len(features), -1).numpy()
    towers = DirectTower(policy.actor, found), DirectTower(policy.critic, found)
    score: Score
    if isinstance(head := policy.head, Gaussian):
        score = partial(_normal, head.log_std.detach().numpy(), found[head.log_std].numpy())
    else:
        score, actions = _categorical, actions - head.start.numpy()
    for _ in range(settings.epochs):
        order = torch.randperm(len(features)).numpy()
        for start in range(0, len(order), settings.minibatch_size):
            index = order[start : start + settings.minibatch_size]
            steps = features.take(index, 0), actions.take(index, 0), numbers.take(index, 1)
            with np.errstate(all="ignore"):
                loss, figures = _work_out(*towers, score, settings, *steps)
            yield figures, partial(optimizer.step_on_host, loss)


def _work_out(
    actor: DirectTower,
    critic: DirectTower,
    score: Score,
    settings: PPOSettings,
    features: Array,
    actions: Array,
    numbers: Array,
) -> tuple[float, dict[str, float]]:
    """The loss and its figures. Each tower goes back at once, while its rows are in the cache."""
    acted, old_value, advantage, returns, mask = numbers
    share = mask / max(int(np.count_nonzero(mask)), 1)
    log_prob, entropy, through_head = score(actor.forward(features), actions)
    log_ratio = np.where(mask, log_prob - acted, 0)
    ratio = np.exp(log_ratio)
    gain, capped = ratio * advantage, ratio.clip(1 - settings.clip, 1 + settings.clip) * advantage
    actor.backward(through_head(-share * gain * (gain <= capped), -settings.entropy_coef * share))

    value = critic.forward(features)[:, 0]
    error = value - returns
    squares = error**2
    if (reach := settings.value_clip) is not None:
        held_back = (value.clip(old_value - reach, old_value + reach) - returns) ** 2
        error, squares = error * (squares >= held_back), np.maximum(squares, held_back)
    critic.backward((2 * settings.value_coef * share * error)[:, None])

    by_step = -np.minimum(gain, capped), squares, entropy, np.expm1(log_ratio) - log_ratio
    means = [float(each.dot(share)) for each in by_step]
    loss = means[0] + settings.value_coef * means[1] - settings.entropy_coef * means[2]
    return loss, dict(zip(("policy_loss", "value_loss", "entropy", "kl"), means, strict=True))


def _categorical(output: Array, actions: Array) -> Scores:
    # As [widest, N, choices], because NumPy is slow to reduce a short last axis.
    logits = output.reshape(len(output), actions.shape[1], -1).transpose(2, 0, 1).copy()
    logits -= logits.max(0)
    log_p = logits - np.log(np.exp(logits).sum(0))
    p, chosen = np.exp(log_p), np.arange(len(logits))[:, None, None] == actions
    entropies = -(p * log_p).sum(0)

    def back(by_log_prob: Array, by_entropy: Array) -> Array:
        slope = by_log_prob[:, None] * (chosen - p) - by_entropy[:, None] * p * (log_p + entropies)
        return np.asarray(slope.transpose(1, 2, 0).reshape(output.shape))

    return (log_p * chosen).sum(0).sum(1), entropies.sum(1), back


def _normal(log_std: Array, by_log_std: Array, output: Array, actions: Array) -> Scores:
    precision = np.exp(-log_std)
    noise = (actions.astype(np.float32) - output) * precision
    peak = np.log(precision).sum() - np.float32(0.5 * np.log(2 * np.pi) * len(log_std))

    def back(by_log_prob: Array, by_entropy: Array) -> Array:
        by_log_std[:] = (by_log_prob[:, None] * (noise**2 - 1)).sum(0) + by_entropy.sum()
        return np.asarray(by_log_prob[:, None] * noise * precision)

    return peak - 0.5 * (noise**2).sum(1), np.full(len(output), len(log_std) / 2 - peak), back
