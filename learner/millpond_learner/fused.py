"""The private functions of torch that the learner uses. Most handle many tensors in one call.

For a small network, a Python loop over the parameters costs more than the arithmetic. The public
`torch.optim.Adam` and `clip_grad_norm_` spend a tenth of each gradient step in Python, and the
former takes over a second to import the compiler. Tests hold each function here to the public way.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-5,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}
_ONE = torch.ones(())


class Moments(NamedTuple):
    """Adam's state for one parameter."""

    mean: Tensor
    mean_square: Tensor
    steps: Tensor


@torch.no_grad()
def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target."""
    torch._foreach_copy_(targets, sources)


@torch.no_grad()
def lerp_all(targets: list[Tensor], sources: list[Tensor], fraction: float) -> None:
    """Moves each target that fraction of the way to its source."""
    torch._foreach_lerp_(targets, sources, fraction)


def has_hooks(module: torch.nn.Module) -> bool:
    """Tells whether calling a module, or its backward pass, runs any hook."""
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    everywhere = torch.nn.modules.module
    return any(getattr(module, kind) or getattr(everywhere, f"_global{kind}") for kind in kinds)


def is_transforming() -> bool:
    """Tells whether autocast, forward-mode gradients or a transform of `torch.func` is on."""
    return (
        torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def total_norm(tensors: list[Tensor]) -> Tensor:
    """Returns the Euclidean norm of all their numbers together, as a float32 scalar."""
    norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))
    return norm.float()


@torch.no_grad()
def adam_step(
    parameters: list[Tensor],
    gradients: list[Tensor],
    moments: Sequence[Moments],
    learning_rate: float,
) -> None:
    """Takes one step of Adam. The parameters must be on the CPU, and have one dtype."""
    means, mean_squares, steps = zip(*moments, strict=True)
    torch._foreach_add_(steps, [_ONE] * len(steps))
    torch._fused_adam_(
        parameters, gradients, means, mean_squares, [], steps, lr=learning_rate, **_ADAM
    )


@torch.no_grad()
def adam_step_unless(
    skip: Tensor,
    parameters: list[Tensor],
    gradients: list[Tensor],
    moments: Sequence[Moments],
    learning_rate: float,
    divisor: Tensor | None,
) -> None:
    """Takes one step of Adam on any device, with the gradients divided by `divisor`.

    It changes nothing if the scalar `skip` is 1. The device decides that, so nothing waits for it.
    """
    means, mean_squares, steps = map(list, zip(*moments, strict=True))
    adam(
        parameters,
        gradients,
        means,
        mean_squares,
        [],
        steps,
        fused=True,
        grad_scale=divisor,
        found_inf=skip,
        lr=learning_rate,
        **_ADAM,
    )
