"""Which policies can run on NumPy arrays, and their features. This exists only for speed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from millpond_core.data.arrays import Array, to_numpy
from millpond_core.data.tree import Tree, map_tree
from millpond_core.policies.actor_critic import ActorCritic
from millpond_core.policies.base import Policy
from millpond_core.policies.encoders import Numbers
from millpond_core.policies.fast_layers import standardizer
from millpond_core.policies.heads import Categoricals, Gaussian
from millpond_core.policies.modes import is_built_in
from millpond_core.policies.q_network import QNetwork
from millpond_core.policies.squashed_gaussian import SquashedGaussian
from millpond_core.tensors.convert import to_tensor

Features = Callable[[Tree], Array]
"""Maps [N, ...] observations, as arrays or tensors on the CPU, to [N, width] float32."""


def has_two_plain_towers(policy: Policy) -> bool:
    """Tells whether this is the built-in actor-critic, with only its towers and head to learn.

    Its actions must be one Box, or unmasked choices that are all of one size.
    """
    if type(policy) is not ActorCritic or policy.critic is None:
        return False
    head = policy.head
    is_categorical = isinstance(head, Categoricals) and head.used is None
    is_plain = isinstance(head, Gaussian) or (is_categorical and not policy.masks_actions)
    return is_plain and _learns_only(policy, policy.actor, policy.critic, head)


def has_one_plain_tower(policy: Policy) -> bool:
    """Tells whether this is DQN's or SAC's built-in policy, unmasked and with only a tower."""
    if not isinstance(policy, QNetwork | SquashedGaussian):
        return False
    return not policy.masks_actions and _learns_only(policy, policy.tower)


def _learns_only(policy: Policy, *parts: nn.Module) -> bool:
    """Tells whether a policy is built in, and all its weights are plain float32 in these parts."""
    return (
        is_built_in(policy)
        and {*policy.parameters()} == {each for part in parts for each in part.parameters()}
        and all(
            p.is_cpu and p.dtype == torch.float32 and p.requires_grad and p.is_contiguous()
            for p in policy.parameters()
        )
    )


def features_of(encoder: Any) -> Features:
    """Returns what does an encoder's work. One plain vector of numbers is spared torch's calls."""

    @torch.no_grad()
    def through_torch(obs: Tree) -> Array:
        tensors = map_tree(lambda leaf: to_tensor(to_numpy(leaf)), obs)
        return np.ascontiguousarray(encoder(tensors).numpy())

    modules = [*encoder.parts, *encoder.sets]
    part = modules[0]
    if len(modules) > 1 or not isinstance(part, Numbers):
        return through_torch
    standardize = standardizer(part.moments) if part.moments else np.asarray

    def directly(obs: Tree) -> Array:
        if isinstance(obs, dict) or (numbers := to_numpy(obs)).dtype.kind not in "biuf":
            return through_torch(obs)
        if numbers.dtype != np.float32:
            with np.errstate(over="ignore"):
                numbers = numbers.astype(np.float32)
        return standardize(np.ascontiguousarray(numbers).reshape(-1, part.width))

    return directly
