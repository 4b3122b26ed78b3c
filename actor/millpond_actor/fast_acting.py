"""The `act` of plain built-in policies, on NumPy arrays. This module exists only for speed.

For a small network, torch's calls cost several times what a cheap simulator's step does.
tests/actor/test_fast_acting.py holds this to the policy's own methods.
"""

import math
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch

from millpond_core.data.arrays import Array
from millpond_core.data.tree import Tree
from millpond_core.policies.base import Policy
from millpond_core.policies.fast_features import (
    features_of,
    has_one_plain_tower,
    has_two_plain_towers,
)
from millpond_core.policies.fast_layers import Layers
from millpond_core.policies.heads import Categoricals, Gaussian
from millpond_core.policies.q_network import QNetwork
from millpond_core.tensors.kernel import float_kernel


class FastActing(Protocol):
    def act(self, obs: Tree) -> tuple[Array, dict[str, Tree]]:
        """Explores with the policy's present weights. Returns actions, and fields to record."""


def for_policy(policy: Policy) -> FastActing | None:
    """Returns what can act for a built-in policy with only towers and a plain head, or None."""
    if isinstance(policy, QNetwork) and has_one_plain_tower(policy):
        return _EpsilonGreedy(policy)
    if has_two_plain_towers(policy) and not policy.critic_encoder:
        return _ActorCritic(policy)
    return None


def _new_generator() -> np.random.Generator:
    """Is seeded from torch's, so that the actor's seed decides its draws."""
    return np.random.default_rng(int(torch.randint(2**62, ())))


class _EpsilonGreedy:
    def __init__(self, policy: Any) -> None:
        self._features = features_of(policy.encoder)
        self._tower = Layers.of(policy.tower)
        self._generator = _new_generator()
        self._start = int(policy.action_space.start)
        self._epsilons = cache(lambda lanes: policy.epsilons(lanes).numpy())

    def act(self, obs: Tree) -> tuple[Array, dict[str, Tree]]:
        with np.errstate(all="ignore"):
            advantages = self._tower.forward(self._features(obs))[:, 1:]
        lanes, options = advantages.shape
        to_explore, to_choose = self._generator.random((2, lanes))
        at_random = (to_choose * options).astype(np.int64)
        choice = np.where(to_explore < self._epsilons(lanes), at_random, advantages.argmax(1))
        return choice + self._start, {}


class _ActorCritic:
    def __init__(self, policy: Any) -> None:
        self._features = features_of(policy.encoder)
        self._actor = Layers.of(policy.actor)
        self._critic = Layers.of(policy.critic)
        self._generator = _new_generator()
        self._shape = policy.action_space.shape
        head: Categoricals | Gaussian = policy.head
        if isinstance(head, Categoricals):
            self._start = head.start.numpy()
            self._draw = self._draw_choices
        else:
            self._log_std = head.log_std.detach().numpy()
            self._middle = None if head.middle is None else head.middle.numpy()
            self._half_range = head.half_range.numpy()
            self._draw = self._draw_numbers

    def act(self, obs: Tree) -> tuple[Array, dict[str, Tree]]:
        features = self._features(obs)
        with np.errstate(all="ignore"):  # What is not finite is refused later, with its cause.
            action, log_prob = self._draw(self._actor.forward(features))
            value = self._critic.forward(features)[:, 0]
        return action.reshape(-1, *self._shape), {"log_prob": log_prob, "value": value}

    def _draw_choices(self, logits: Array, /) -> tuple[Array, Array]:
        chances = self._generator.random((len(logits), len(self._start)))
        action = np.empty(chances.shape, np.int64)
        log_prob = np.zeros(len(logits), np.float32)
        _choose(logits, chances, self._start, action, log_prob)
        return action, log_prob

    def _draw_numbers(self, mean: Array, /) -> tuple[Array, Array]:
        std = np.exp(self._log_std)
        noise = self._generator.standard_normal(mean.shape, np.float32)
        action = mean + noise * std
        if self._middle is not None:
            action = self._middle + self._half_range * action
            # The learner will see the action as it is rounded.
            noise = ((action - self._middle) / self._half_range - mean) / std
        log_peak = -self._log_std.sum() - len(std) * math.log(2 * math.pi) / 2
        return action, log_peak - np.square(noise).sum(1) / 2


@float_kernel
def _choose(logits: Array, chances: Array, start: Array, action: Array, log_prob: Array) -> None:
    """Fills `action`, [N, choices], by the uniform `chances`, and adds to `log_prob`, [N]."""
    lanes, choices = chances.shape
    options = logits.shape[1] // choices
    running = np.empty(options)
    for lane in range(lanes):
        for choice in range(choices):
            first = choice * options
            highest = logits[lane, first]
            for option in range(options):
                highest = max(highest, logits[lane, first + option])
            total = 0.0
            for option in range(options):
                total += math.exp(logits[lane, first + option] - highest)
                running[option] = total
            chosen = 0
            while chosen < options - 1 and running[chosen] <= chances[lane, choice] * total:
                chosen += 1
            action[lane, choice] = start[choice] + chosen
            log_prob[lane] += logits[lane, first + chosen] - highest - math.log(total)
