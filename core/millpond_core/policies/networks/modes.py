"""How Millpond runs a network: in which mode, and on a copy of its input.

Dropout, batch norm and their like behave differently in training and in evaluation.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar, cast

from torch import Tensor, nn

from millpond_core.execution.arguments import put_together, take_apart
from millpond_core.policies.networks.normalize import RunningMoments
from millpond_core.tensors.convert import modules_of

T = TypeVar("T")

_RANDOM_LAYERS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout, nn.RReLU, nn.MultiheadAttention, nn.RNNBase),
)


def own_copy(given: T) -> T:
    """Returns nested tensors or a batch for a policy to have, which it may change in place."""
    tensors: list[Tensor] = []
    outline = take_apart(given, tensors)
    return cast(T, put_together(outline, map(Tensor.clone, tensors)))


def own_statistics(policy: nn.Module) -> list[Tensor]:
    """Returns the saved buffers, such as batch norm's, that are not of a built-in normaliser."""
    return [
        buffer
        for module in policy.modules()
        if not isinstance(module, RunningMoments)
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]


def as_when_acting(policy: nn.Module) -> AbstractContextManager[None]:
    """Has a policy compute what it would in an actor, for the length of a `with` block."""
    # cuDNN gives a recurrent layer's gradients only in training mode, so that layer stays in it.
    return _in_modes(policy, lambda module: isinstance(module, nn.RNNBase))


def without_dropout(policy: nn.Module) -> AbstractContextManager[None]:
    """Turns off only the layers that are random in training, so that batch norm sees no noise."""
    return _in_modes(policy, lambda each: each.training and not isinstance(each, _RANDOM_LAYERS))


@contextmanager
def _in_modes(policy: nn.Module, trains: Callable[[nn.Module], bool]) -> Iterator[None]:
    """Sets each module's mode, with no dropout in recurrent layers, and then gives it its own back.

    It writes to the modules' dicts, since torch's `__setattr__` takes as long as a small layer.
    """
    modules = modules_of(policy)
    modes = [module.training for module in modules]
    dropouts = {module: module.dropout for module in modules if isinstance(module, nn.RNNBase)}
    try:
        for module in modules:
            vars(module)["training"] = trains(module)
        for module in dropouts:
            module.dropout = 0.0
        yield
    finally:
        for module, training in zip(modules, modes, strict=True):
            vars(module)["training"] = training
        for module, dropout in dropouts.items():
            module.dropout = dropout
