"""How Millpond runs a user's network: in which mode, and on a copy of its input.

Dropout, batch norm and their like behave differently in training and in evaluation. The built-in
policies have no such layer and leave their input alone, so for them all of this does nothing.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.data.tree import map_tree

T = TypeVar("T")

_RANDOM_LAYERS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout, nn.RReLU, nn.MultiheadAttention, nn.RNNBase),
)


def is_built_in(policy: nn.Module) -> bool:
    """Tells whether a policy is one of Millpond's own, with no layer of a user's in it."""
    if not type(policy).__module__.startswith(f"{__package__}."):
        return False
    return not getattr(getattr(policy, "settings", None), "has_own_encoder", False)


def own_copy(policy: nn.Module, given: T) -> T:
    """Returns nested tensors or a batch for a policy to have, which it may change in place."""
    if is_built_in(policy):
        return given
    copied = map_tree(Tensor.clone, given)
    if isinstance(given, Batch):
        info = copy.copy(given.info)
        vars(info).update(map_tree(_clone_if_tensor, vars(info)))
        copied = Batch(copied, info)
    return cast(T, copied)


def _clone_if_tensor(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value


@contextmanager
def as_when_acting(policy: nn.Module) -> Iterator[None]:
    """Has a policy compute what it would in an actor, for the length of a `with` block."""
    with _restoring_modes(policy) as modules:
        for module in modules:
            # cuDNN gives a recurrent layer's gradients only in training mode, so that layer stays
            # in it, and has its dropout turned off instead.
            module.training = isinstance(module, nn.RNNBase)
            if isinstance(module, nn.RNNBase):
                module.dropout = 0.0
        yield


@contextmanager
def without_dropout(policy: nn.Module) -> Iterator[None]:
    """Turns off only the layers that are random in training, so that batch norm sees no noise."""
    with _restoring_modes(policy) as modules:
        for module in modules:
            module.training &= not isinstance(module, _RANDOM_LAYERS)
        yield


@contextmanager
def _restoring_modes(policy: nn.Module) -> Iterator[list[nn.Module]]:
    """Yields a user's modules, and then gives each its own mode back, as one may be frozen."""
    modules = [] if is_built_in(policy) else [*policy.modules()]
    modes = [module.training for module in modules]
    dropouts = {module: module.dropout for module in modules if isinstance(module, nn.RNNBase)}
    try:
        yield modules
    finally:
        for module, training in zip(modules, modes, strict=True):
            module.training = training
        for module, dropout in dropouts.items():
            module.dropout = dropout
