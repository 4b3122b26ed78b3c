"""Has the plain MLPs inside a user's policy run as one operation of autograd each.

A plain MLP is the start of an `nn.Sequential`: linear layers, with tanh or with ReLU between them.
Whatever else the policy does, before or after, is left to autograd.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from millpond_learner import fused
from millpond_learner.fast_cpu.tower import DirectTower


@contextmanager
def fusing_towers(policy: nn.Module) -> Iterator[None]:
    """Replaces the `forward` of each such `nn.Sequential`, for the length of a `with` block."""
    lengths = {module: _plain_length(module) for module in policy.modules()}
    towers = [module for module, length in lengths.items() if length > 1]
    for tower in towers:
        layers = [*tower.children()]
        plain = nn.Sequential(*layers[: lengths[tower]])
        vars(tower)["forward"] = partial(_forward, plain, layers[len(plain) :])
    try:
        yield
    finally:
        for tower in towers:
            del vars(tower)["forward"]


def _plain_length(module: nn.Module) -> int:
    """Returns how many of a module's first layers make a plain MLP."""
    if type(module) is not nn.Sequential or "forward" in vars(module):
        return 0
    layers = [*module.children()]
    # A layer that is there twice is listed once.
    if len(layers) != len(module) or len(layers) < 3 or type(layers[1]) not in (nn.Tanh, nn.ReLU):
        return 0
    length = 0
    for place, layer in enumerate(layers):
        is_linear = place % 2 == 0
        if type(layer) is not (nn.Linear if is_linear else type(layers[1])):
            break
        if fused.has_hooks(layer) or "forward" in vars(layer):
            break
        if is_linear:
            if not all(map(_is_plain, (layer.weight, layer.bias))):
                break
            length = place + 1
    return length


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype == torch.float32


def _forward(plain: nn.Sequential, rest: list[nn.Module], input: Any) -> Any:
    fits = _is_plain(input) and input.shape[1:] == (plain[0].in_features,)
    if fused.is_transforming() or not fits:
        output = plain(input)
    else:
        weights = [each for layer in [*plain][::2] for each in (layer.weight, layer.bias)]
        output = _Tower.apply(plain, input, *weights)  # type: ignore[no-untyped-call]
    for layer in rest:
        output = layer(output)
    return output


class _Tower(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, plain: nn.Sequential, input: Tensor, *weights: Tensor) -> Tensor:
        context.plain = plain
        context.tower = DirectTower(plain)
        context.save_for_backward(input, *weights)
        return torch.from_numpy(context.tower.forward(input.detach().numpy()))

    @staticmethod
    def backward(context: Any, output_grad: Tensor) -> Any:
        given = context.saved_tensors  # Reading these checks that none was changed in place.
        is_needed = context.needs_input_grad[1:]
        if torch.is_grad_enabled():  # The gradient is to be differentiated in its turn.
            needed = [each for each, wanted in zip(given, is_needed, strict=True) if wanted]
            output = context.plain(given[0])
            found = iter(torch.autograd.grad(output, needed, output_grad, create_graph=True))
            return None, *(next(found) if wanted else None for wanted in is_needed)
        gradients = context.tower.new_gradients(output_grad.numpy(), of_input=is_needed[0])
        return None, *(None if each is None else torch.from_numpy(each) for each in gradients)
