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
    sequences = [each for each in policy.modules() if type(each) is nn.Sequential]
    lengths = {sequence: _plain_length(sequence) for sequence in sequences}
    towers = [module for module, length in lengths.items() if length > 1]
    for tower in towers:
        vars(tower)["forward"] = PlainTower(tower, lengths[tower], with_gradients)
    try:
        yield
    finally:
        for tower in towers:
            del vars(tower)["forward"]


class PlainTower:
    """Is the `forward` of a sequence, of which the first `length` modules make a plain MLP."""

    def __init__(
        self, sequence: nn.Sequential, length: int, with_gradients: WithGradients | None
    ) -> None:
        self._sequence = sequence
        self._modules = [*sequence]
        self._plain = self._modules[:length]
        self._rest = self._modules[length:]
        self._hooks = [hooks for module in self._plain for hooks in _hooks_of(module)]
        self._with_gradients = with_gradients
        self._activation = ACTIVATIONS[type(sequence[1])]
        self._input_shape = (sequence[0].in_features,)
        self._arrays = SharedArrays()

    def __call__(self, input: Any) -> Any:
        # The policy's own code may have added a hook, or replaced a layer, since the block began.
        if _is_transforming() or any(self._hooks) or [*self._sequence] != self._modules:
            return nn.Sequential.forward(self._sequence, input)  # type: ignore[no-untyped-call]
        fits = _is_plain(input) and input.shape[1:] == self._input_shape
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


def _plain_length(module: nn.Sequential) -> int:
    """Returns how many of a module's first layers make a plain MLP."""
    if "forward" in vars(module):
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
        if any(_hooks_of(layer)) or "forward" in vars(layer):
            break
        if is_linear:
            if not all(map(_is_plain, (layer.weight, layer.bias))):
                break
            length = place + 1
    return length


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype == torch.float32


def _hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    """Returns the mappings in which torch keeps the hooks of a module and of its backward pass."""
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    of_every_module = [getattr(torch.nn.modules.module, f"_global{kind}") for kind in kinds]
    return [*(getattr(module, kind) for kind in kinds), *of_every_module]


def _is_transforming() -> bool:
    """Tells whether a compiler, autocast, forward-mode gradients or `torch.func` is at work."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )
