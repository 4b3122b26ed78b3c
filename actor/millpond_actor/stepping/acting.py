"""Runs a policy for a number of lanes, on its device."""

from typing import Any

import numpy as np
import torch

from millpond_core.data.tree import Tree, flatten, map_tree
from millpond_core.execution.inductor import undone
from millpond_core.execution.runner import CALLS_TO_RECORD, Runner
from millpond_core.policies.base import Policy, has_state
from millpond_core.policies.networks.modes import own_copy
from millpond_core.policies.spaces.entries import row_of
from millpond_core.tensors.convert import to_tensor, where_lanes


class Acting:
    """Autograd is off only while the policy runs, so an environment may use it.

    The policy runs eagerly unless a `runner` is given. The next call may overwrite a result.
    """

    def __init__(
        self, policy: Policy, device: torch.device, lanes: int, runner: Runner | None = None
    ) -> None:
        self.policy = policy
        self.device = device
        self.lanes = lanes
        self._runner = runner or Runner(device)

    def act(self, obs: Tree, state: Tree, deterministic: bool = False) -> tuple[Tree, Tree, Tree]:
        """Returns what the policy's `act` does, given tensors."""
        return self._runner.run(self._act, obs, state, deterministic)

    def restarted(self, lanes: Any, state: Tree) -> Tree:
        """Returns the recurrent state, with the initial one in the marked lanes."""
        return self._runner.run(self._restarted, to_tensors(lanes), state)

    def initial_state(self) -> Tree:
        # The initial state may be a parameter, and `act` may write to a state, so this is a copy.
        with torch.no_grad(), self.device:
            return map_tree(self.copy_on_device, self.policy.initial_state(self.lanes))

    @torch.no_grad()
    def warm_up(self, obs: Tree, first: Any) -> None:
        """Has the runner record what a move calls, and then undoes all that those calls did."""
        state = self.initial_state()
        with undone(self.policy.buffers(), self.device):
            for _ in range(CALLS_TO_RECORD):
                self.act(to_tensors(obs), own_copy(state))
                if has_state(state):
                    self.restarted(first, state)

    @torch.no_grad()
    def value(self, obs: Tree, state: Tree) -> torch.Tensor:
        """Returns the policy's values of [N, ...] observations that it does not act on."""
        copies = map_tree(self.copy_on_device, {"obs": to_tensors(obs), "state": to_tensors(state)})
        return self.policy.value(copies["obs"], copies["state"])

    def values_of_steps(self, obs: Tree, states: Tree) -> torch.Tensor:
        """Does what `value` does for [T, B, ...] tensors, one step of all the lanes at a time."""
        length = len(next(iter(flatten(obs).values())))
        steps = ((row_of(obs, t), row_of(states, t)) for t in range(length))
        return torch.stack([self._runner.run(self.value, *each).clone() for each in steps])

    def copy_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=True, copy=True)

    def _act(self, obs: Tree, state: Tree, deterministic: bool) -> tuple[Tree, Tree, Tree]:
        # Only evaluation asks for it, so a policy that is only trained need not take the keyword.
        options = {"deterministic": True} if deterministic else {}
        with torch.no_grad():
            return self.policy.act(own_copy(obs), state, **options)

    def _restarted(self, lanes: torch.Tensor, state: Tree) -> Tree:
        return where_lanes(lanes, self.initial_state(), state)


def to_tensors(tree: Tree) -> Tree:
    """Returns nested arrays as tensors that share their memory. Tensors stay as they are."""
    return map_tree(lambda leaf: to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)
