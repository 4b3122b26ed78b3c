"""Has the plain MLPs inside a user's policy run as one operation of autograd each."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from millpond_core.policies.own_towers import PlainTower, fast_towers
from millpond_learner.fast_cpu.tower import DirectTower


def towers_as_operations(policy: nn.Module) -> AbstractContextManager[None]:
    """Does what `fast_towers` does, and speeds the MLPs up while autograd is on too."""
    return fast_towers(policy, with_gradients=_as_one_operation)


def _as_one_operation(tower: PlainTower, input: Tensor) -> Tensor:
    output: Tensor = _Tower.apply(tower, input, *tower.parameters())  # type: ignore[no-untyped-call]
    return output


class _Tower(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tower: PlainTower, input: Tensor, *weights: Tensor) -> Tensor:
        context.tower = tower
        context.direct = DirectTower(tower.layers_with(weights))
        context.save_for_backward(input, *weights)
        return torch.from_numpy(context.direct.forward(input.numpy(force=True)))

    @staticmethod
    def backward(context: Any, output_grad: Tensor) -> Any:
        given = context.saved_tensors  # Reading these checks that none was changed in place.
        is_needed = context.needs_input_grad[1:]
        if torch.is_grad_enabled():  # The gradient is to be differentiated in its turn.
            needed = [each for each, wanted in zip(given, is_needed, strict=True) if wanted]
            output = context.tower.through_torch(given[0])
            found = iter(torch.autograd.grad(output, needed, output_grad, create_graph=True))
            return None, *(next(found) if wanted else None for wanted in is_needed)
        gradients = context.direct.new_gradients(output_grad.numpy(), of_input=is_needed[0])
        return None, *[None if each is None else torch.from_numpy(each) for each in gradients]
