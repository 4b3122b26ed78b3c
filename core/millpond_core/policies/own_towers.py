"""Finds the plain MLPs inside a user's policy, and has them run on `fast_layers`.

This module exists only for speed. A plain MLP is the start of an `nn.Sequential`: linear layers,
with tanh or with ReLU between them. Whatever else the policy does, before or after, is left to
torch. tests/learner/test_own_towers.py holds the results to those of the modules left alone.

Torch has no public way to ask for a module's hooks, or whether a transform is on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from millpond_core.policies.fast_layers import ACTIVATIONS, Layers, SharedArrays

WithGradients = Callable[["PlainTower", Tensor], Tensor]
"""Runs a tower's plain layers on an input that fits them, while autograd is on."""


@contextmanager
def fast_towers(policy: nn.Module, with_gradients: WithGradients | None = None) -> Iterator[None]:
    """Replaces the `forward` of each such `nn.Sequential`, for the length of a `with` block."""
    lengths = {module: _plain_length(module) for module in policy.modules()}
    towers = [module for module, length in lengths.items() if length > 1]
    for tower in towers:
        vars(tower)["forward"] = PlainTower([*tower.children()], lengths[tower], with_gradients)
    try:
        yield
    finally:
        for tower in towers:
            del vars(tower)["forward"]


class PlainTower:
    """Is the `forward` of a sequence of modules, of which the first `length` make a plain MLP."""

    def __init__(
        self, modules: list[nn.Module], length: int, with_gradients: WithGradients | None
    ) -> None:
        self._plain = modules[:length]
        self._rest = modules[length:]
        self._with_gradients = with_gradients
        self._activation = ACTIVATIONS[type(modules[1])]
        self._input_shape = (modules[0].in_features,)
        self._arrays = SharedArrays()

    def __call__(self, input: Any) -> Any:
        fits = not _is_transforming() and _is_plain(input) and input.shape[1:] == self._input_shape
        if fits and not torch.is_grad_enabled():
            layers = self.layers_with(self.parameters())
            output = torch.from_numpy(layers.forward(input.numpy(force=True)))
        elif fits and self._with_gradients:
            output = self._with_gradients(self, input)
        else:
            output = self.through_torch(input)
        for module in self._rest:
            output = module(output)
        return output

    def parameters(self) -> list[Any]:
        """Returns the weight and then the bias of each plain linear layer, as they are now."""
        return [each for layer in self._plain[::2] for each in (layer.weight, layer.bias)]

    def layers_with(self, parameters: Sequence[Tensor]) -> Layers:
        """Returns the plain layers, sharing the memory of what `parameters` gave."""
        return Layers(self._arrays.of(parameters), self._activation)

    def through_torch(self, input: Any) -> Any:
        """Runs the plain layers as the modules themselves do."""
        for module in self._plain:
            input = module(input)
        return input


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
        if _has_hooks(layer) or "forward" in vars(layer):
            break
        if is_linear:
            if not all(map(_is_plain, (layer.weight, layer.bias))):
                break
            length = place + 1
    return length


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype == torch.float32


def _has_hooks(module: nn.Module) -> bool:
    """Tells whether calling a module, or its backward pass, runs any hook."""
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    everywhere = torch.nn.modules.module
    return any(getattr(module, kind) or getattr(everywhere, f"_global{kind}") for kind in kinds)


def _is_transforming() -> bool:
    """Tells whether a compiler, autocast, forward-mode gradients or `torch.func` is at work."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )
