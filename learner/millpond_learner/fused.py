"""The private functions of torch that the learner uses. Most handle many tensors in one call.

For a small network, a Python loop over the parameters costs more than the arithmetic. The public
`torch.optim.Adam` and `clip_grad_norm_` spend a tenth of each gradient step in Python, and the
former takes over a second to import the compiler. Tests hold each function here to the public way.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.optim.adam import adam

ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-5,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class Moments(NamedTuple):
    """Adam's state for one parameter."""

    mean: Tensor
    mean_square: Tensor
    steps: Tensor

    @classmethod
    def before_any_step(cls, parameter: Tensor) -> Self:
        steps = torch.zeros((), device=parameter.device)
        return cls(torch.zeros_like(parameter), torch.zeros_like(parameter), steps)


@torch.no_grad()
def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target."""
    torch._foreach_copy_(targets, sources)


@torch.no_grad()
def lerp_all(targets: list[Tensor], sources: list[Tensor], fraction: float) -> None:
    """Moves each target that fraction of the way to its source."""
    torch._foreach_lerp_(targets, sources, fraction)


def gradients(
    outputs: Sequence[Tensor], output_grads: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[Tensor | None, ...]:
    """Is `torch.autograd.grad` with `allow_unused`. The caller must give each output's gradient.

    The public function imports SymPy to compare their shapes, and this one does not.
    """
    return torch.autograd.graph._engine_run_backward(
        tuple(outputs),
        tuple(output_grads),
        keep_graph=False,
        create_graph=False,
        inputs=tuple(inputs),
        allow_unreachable=True,
        accumulate_grad=False,
    )


def total_norm(tensors: list[Tensor]) -> Tensor:
    """Returns the Euclidean norm of all their numbers together, as a float32 scalar."""
    norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))
    return norm.float()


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
        **ADAM,
    )
