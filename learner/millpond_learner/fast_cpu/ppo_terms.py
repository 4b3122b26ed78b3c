"""PPO's loss on a CPU, with its gradient in a policy's outputs worked out by hand.

That spares any policy some forty small operations of autograd's. The loss is `ppo_loss` of
`algorithms/ppo.py`, and a test holds the two to the same weights.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from millpond_core.data.arrays import Array
from millpond_core.data.batch import Batch
from millpond_core.tensors.kernel import float_kernel
from millpond_learner.ranks import Part
from millpond_learner.settings import PPOSettings


class Recorded(NamedTuple):
    """What the loss needs of N steps, besides the policy's outputs. Each is [N] float32.

    Attributes:
        log_prob_before: That of the policy as the update found it, where moves count from there.
        loss_weight: Zero for a masked step. The others are equal, and add up to 1.
    """

    log_prob: Array
    log_prob_before: Array
    value: Array
    advantage: Array
    returns: Array
    loss_weight: Array


class KnownLoss(NamedTuple):
    """A loss, with its gradient in each of the outputs that it depends on."""

    value: float
    outputs: list[Tensor]
    output_grads: list[Tensor]


class RecordedBatch:
    """Copies what the loss needs of a batch into one array, so that one call picks a minibatch."""

    def __init__(self, batch: Batch, log_prob_before: Tensor, value: Tensor) -> None:
        info = batch.info
        columns = batch["log_prob"], log_prob_before, value, info.advantage, info.returns, info.mask
        self._columns = np.array([each.numpy() for each in columns], np.float32)

    def pick(self, part: Part) -> tuple[Recorded, int]:
        """Returns a minibatch's steps, flat, and how many of them are not masked."""
        *columns, mask = self._columns.take(part.rows, -1).reshape(len(self._columns), -1)
        steps = int(np.count_nonzero(mask)) if part.has_share else 0
        loss_weight = mask * np.float32(1 / steps if steps else 0)
        return Recorded._make([*columns, loss_weight]), steps


def policy_terms(
    log_prob: Array, entropy: Array, recorded: Recorded, settings: PPOSettings
) -> tuple[dict[str, float], Array, Array]:
    """Returns the policy's metrics, and the loss's gradients in `log_prob` and in `entropy`."""
    weights = recorded.loss_weight
    log_prob_grad = np.zeros(len(log_prob), np.float32)
    policy_loss, kl, update_kl = _surrogate(
        log_prob, *recorded[:2], recorded.advantage, weights, settings.clip, log_prob_grad
    )
    metrics = {"policy_loss": policy_loss, "entropy": float(entropy.dot(weights)), "kl": kl}
    if settings.desired_kl is not None:
        metrics["update_kl"] = update_kl
    return metrics, log_prob_grad, -settings.entropy_coef * weights


def value_terms(value: Array, recorded: Recorded, settings: PPOSettings) -> tuple[float, Array]:
    """Returns the value loss, and the whole loss's gradient in `value`."""
    weights = recorded.loss_weight
    error = value - recorded.returns
    squared_error = error**2
    if (reach := settings.value_clip) is not None:
        clipped = value.clip(recorded.value - reach, recorded.value + reach)
        clipped_squared_error = (clipped - recorded.returns) ** 2
        error = error * (squared_error >= clipped_squared_error)
        squared_error = np.maximum(squared_error, clipped_squared_error)
    return float(squared_error.dot(weights)), 2 * settings.value_coef * weights * error


def total_loss(metrics: dict[str, float], settings: PPOSettings) -> float:
    loss = metrics["policy_loss"] + settings.value_coef * metrics["value_loss"]
    return loss - settings.entropy_coef * metrics["entropy"] if settings.entropy_coef else loss


def is_plain_batch(batch: Batch) -> bool:
    """Tells whether a batch is float32 on the CPU, with one log-probability for each step."""
    shape = batch.info.mask.shape
    return "log_prob_parts" not in batch and _are_plain([batch["log_prob"], batch["value"]], shape)


def are_plain_outputs(outputs: tuple[Any, ...], shape: torch.Size) -> bool:
    """Tells whether a policy's outputs are of that kind too, for steps of this shape."""
    # If nothing has a gradient, autograd is left to say so.
    return _are_plain(outputs, shape) and (outputs[0].requires_grad or outputs[2].requires_grad)


def _are_plain(tensors: Iterable[Any], shape: torch.Size) -> bool:
    return all(
        type(each) is Tensor and each.is_cpu and each.dtype == torch.float32 and each.shape == shape
        for each in tensors
    )


def loss_of(
    outputs: tuple[Tensor, ...], recorded: Recorded, settings: PPOSettings
) -> tuple[KnownLoss, dict[str, Any]]:
    """Returns the loss of a policy's log-probabilities, entropies and values, and its metrics."""
    log_prob, entropy, value = (each.numpy(force=True).ravel() for each in outputs)
    with np.errstate(all="ignore"):
        metrics, log_prob_grad, entropy_grad = policy_terms(log_prob, entropy, recorded, settings)
        metrics["value_loss"], value_grad = value_terms(value, recorded, settings)
    gradients = log_prob_grad, entropy_grad if settings.entropy_coef else None, value_grad
    loss = KnownLoss(total_loss(metrics, settings), [], [])
    for output, gradient in zip(outputs, gradients, strict=True):
        if output.requires_grad and gradient is not None:
            loss.outputs.append(output)
            loss.output_grads.append(torch.from_numpy(gradient.reshape(output.shape)))
    return loss, metrics


@float_kernel
def _surrogate(
    log_prob: Array,
    acted: Array,
    before: Array,
    advantage: Array,
    weights: Array,
    clip: float,
    gradient: Array,
) -> tuple[float, float, float]:
    """Returns the policy loss, and the KLs from `acted` and from `before`.

    The loss's gradient goes into `gradient`, which must start as zeros.
    """
    loss = 0.0
    kl = 0.0
    update_kl = 0.0
    for step in range(len(log_prob)):
        if weights[step] == 0:
            continue
        log_ratio = np.float64(log_prob[step] - acted[step])
        ratio = math.exp(log_ratio)
        surrogate = ratio * advantage[step]
        clipped = min(max(ratio, 1 - clip), 1 + clip) * advantage[step]
        if surrogate > clipped:
            surrogate = clipped
        else:
            gradient[step] = -weights[step] * surrogate
        loss -= weights[step] * surrogate
        kl += weights[step] * (ratio - 1 - log_ratio)
        moved = np.float64(log_prob[step] - before[step])
        moved_ratio = ratio if moved == log_ratio else math.exp(moved)
        update_kl += weights[step] * (moved_ratio - 1 - moved)
    return loss, kl, update_kl
