"""PPO's gradient steps for a small network on a CPU, worked out without autograd.

There, recording and replaying the graph costs twice what the arithmetic does. The loss is that of
`PPO._loss`, and a test holds the two to the same weights.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from millpond_core.arrays import Array
from millpond_core.batch import Batch
from millpond_core.policies.actor_critic import ActorCritic
from millpond_core.policies.base import Policy
from millpond_core.policies.heads import Categoricals, Gaussian
from millpond_learner.optimizer import Optimizer
from millpond_learner.settings import PPOSettings

Gradients = dict[Tensor, Tensor]
Scores = tuple[Array, Array, Callable[[Array, Array, Gradients], Array]]
"""Log-probabilities, entropies, and the way from the loss's slopes in those to its slope in the
tower's output.
"""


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
        and all(p.is_cpu and p.dtype == torch.float32 and p.requires_grad for p in towers)
    )


def gradient_steps(
    policy: Any, batch: Batch, settings: PPOSettings, optimizer: Optimizer
) -> Iterator[tuple[dict[str, Any], Callable[[], None]]]:
    """For each minibatch, its figures and the step that it would take."""
    info = batch.info
    with torch.no_grad():
        features = policy.encoder(batch["obs"])
    notes = batch["log_prob"], batch["value"], info.advantage, info.returns, info.mask
    numbers = torch.stack([each.float() for each in notes]).numpy()
    actions = batch["action"].reshape(len(features), -1).numpy()
    for _ in range(settings.epochs):
        for index in torch.randperm(len(features)).split(settings.minibatch_size):
            steps = features.index_select(0, index), actions[index.numpy()]
            with np.errstate(all="ignore"), torch.no_grad():
                loss, figures, found = _work_out(
                    policy, settings, *steps, numbers[:, index.numpy()]
                )
            yield figures, partial(optimizer.apply, loss, found)


def _work_out(
    policy: Any, settings: PPOSettings, features: Tensor, actions: Array, numbers: Array
) -> tuple[float, dict[str, float], Gradients]:
    acted, old_value, advantage, returns, mask = numbers
    share, found = mask / max(mask.sum(), 1), Gradients()
    acting, valuing = _forward(policy.actor, features), _forward(policy.critic, features)
    score = _normal if isinstance(policy.head, Gaussian) else _categorical
    log_prob, entropy, through_head = score(policy.head, acting[-1].numpy(), actions)

    log_ratio = np.where(mask, log_prob - acted, 0)
    ratio = np.exp(log_ratio)
    gain, capped = ratio * advantage, ratio.clip(1 - settings.clip, 1 + settings.clip) * advantage
    slope = through_head(-share * gain * (gain <= capped), -settings.entropy_coef * share, found)
    _backward(policy.actor, acting, slope, found)

    value = valuing[-1].numpy()[:, 0]
    error = value - returns
    squares = error**2
    if (reach := settings.value_clip) is not None:
        held_back = (value.clip(old_value - reach, old_value + reach) - returns) ** 2
        error, squares = error * (squares >= held_back), np.maximum(squares, held_back)
    _backward(policy.critic, valuing, (2 * settings.value_coef * share * error)[:, None], found)

    by_step = [-np.minimum(gain, capped), squares, entropy, np.expm1(log_ratio) - log_ratio]
    means = (np.stack(by_step) * share).sum(1).tolist()
    loss = means[0] + settings.value_coef * means[1] - settings.entropy_coef * means[2]
    return (
        loss,
        dict(zip(("policy_loss", "value_loss", "entropy", "kl"), means, strict=True)),
        found,
    )


def _categorical(head: Any, output: Array, actions: Array) -> Scores:
    # As [widest, N, choices], because NumPy is slow to reduce a short last axis.
    logits = output.reshape(len(output), actions.shape[1], -1).transpose(2, 0, 1).copy()
    logits -= logits.max(0)
    log_p = logits - np.log(np.exp(logits).sum(0))
    p, chosen = np.exp(log_p), np.arange(len(logits))[:, None, None] == actions - head.start.numpy()
    entropies = -(p * log_p).sum(0)

    def back(by_log_prob: Array, by_entropy: Array, found: Gradients) -> Array:
        slope = by_log_prob[:, None] * (chosen - p) - by_entropy[:, None] * p * (log_p + entropies)
        return np.asarray(slope.transpose(1, 2, 0).reshape(output.shape))

    return (log_p * chosen).sum(0).sum(1), entropies.sum(1), back


def _normal(head: Any, output: Array, actions: Array) -> Scores:
    precision = np.exp(-head.log_std.detach().numpy())
    noise = (actions.astype(np.float32) - output) * precision
    peak = np.log(precision).sum() - np.float32(0.5 * np.log(2 * np.pi) * head.width)

    def back(by_log_prob: Array, by_entropy: Array, found: Gradients) -> Array:
        spread = (by_log_prob[:, None] * (noise**2 - 1)).sum(0) + by_entropy.sum()
        found[head.log_std] = torch.from_numpy(spread)
        return np.asarray(by_log_prob[:, None] * noise * precision)

    return peak - 0.5 * (noise**2).sum(1), np.full(len(output), head.width / 2 - peak), back


def _outer_sum(slope: Tensor, input: Tensor) -> Tensor:
    if min(slope.shape[1], input.shape[1]) < 16:  # NumPy is several times as quick at these
        return torch.from_numpy(slope.numpy().T @ input.numpy())
    return slope.T @ input


def _forward(tower: nn.Sequential, features: Tensor) -> list[Tensor]:
    """Each linear layer's input, and then the last one's output."""
    passed = [features]
    for layer in tower:
        if isinstance(layer, nn.Linear):
            passed.append(torch.addmm(layer.bias, passed[-1], layer.weight.T))
        elif isinstance(layer, nn.Tanh):  # on some CPUs torch's takes longer than the layers do
            np.tanh(output := passed[-1].numpy(), out=output)
        else:
            passed[-1].relu_()
    return passed


def _backward(tower: Any, passed: list[Tensor], by_output: Array, found: Gradients) -> None:
    slope, layers = torch.from_numpy(by_output), [*tower]
    for depth in reversed(range(len(passed) - 1)):
        layer, input = layers[2 * depth], passed[depth]
        found[layer.weight], found[layer.bias] = _outer_sum(slope, input), slope.sum(0)
        if depth:
            slope = slope @ layer.weight
            if isinstance(layers[2 * depth - 1], nn.Tanh):
                torch.ops.aten.tanh_backward.grad_input(slope, input, grad_input=slope)
            else:
                slope *= input.sign()
