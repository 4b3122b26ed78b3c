"""A policy at the controls of a vector."""

from typing import Any, NamedTuple

import numpy as np
import torch

from millpond_actor.vectors.base import Flags, Step, Vector, copied
from millpond_core.arrays import to_numpy, to_tensor
from millpond_core.policies.base import Policy, has_state
from millpond_core.tree import Tree, map_tree


class Move(NamedTuple):
    obs: Tree
    first: Flags  # lanes whose episode starts with `obs`
    action: Tree
    fields: dict[str, Tree]
    state_after: Tree  # before any reset: the state that goes with `step.next_obs`
    step: Step


class Driver:
    """Keeps each lane's observation and recurrent state. Call it under `torch.inference_mode`."""

    def __init__(
        self, vector: Vector, policy: Policy, device: torch.device, seed: int | None = None
    ) -> None:
        self.vector, self.policy, self._device = vector, policy, device
        self._obs = copied(vector.reset(seed))
        self._first = np.ones(vector.lanes, bool)
        self.state = self._initial_state()

    def tensors(self, arrays: Tree) -> Tree:
        return map_tree(lambda array: to_tensor(array).to(self._device), arrays)

    def move(self, deterministic: bool = False) -> Move:
        obs, first = self._obs, self._first
        # Only evaluation asks for it, so a policy that is only trained need not take the keyword.
        options = {"deterministic": True} if deterministic else {}
        action, fields, state = self.policy.act(self.tensors(obs), self.state, **options)
        action_array = map_tree(to_numpy, action)
        step = self.vector.step(action_array)
        self._obs, self.state = copied(step.obs), state
        self._first = step.terminated | step.truncated
        if step.skip is not None:
            self._first |= step.skip
        if has_state(state) and self._first.any():
            self.state = map_tree(_where(self._first), self._initial_state(), state)
        return Move(obs, first, action_array, fields, state, step)

    def _initial_state(self) -> Tree:
        state = self.policy.initial_state(self.vector.lanes)
        return map_tree(lambda leaf: leaf.to(self._device), state) if has_state(state) else state


def _where(lanes: Any) -> Any:
    def choose(these: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        mask = torch.from_numpy(np.array(lanes)).to(others.device)
        return torch.where(mask.view(-1, *[1] * (others.ndim - 1)), these, others)

    return choose
