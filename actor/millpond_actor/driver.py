"""A policy at the controls of a vector."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from millpond_actor.pulse import Pulse
from millpond_actor.vectors.base import Flags, Step, Vector, copied
from millpond_actor.vectors.lanes import Failure
from millpond_core.arrays import to_numpy, to_tensor
from millpond_core.errors import MillpondError
from millpond_core.policies.base import Policy, has_state
from millpond_core.tree import Tree, map_tree

T = TypeVar("T")


def calling(pulse: Pulse, call: Callable[..., T], *arguments: Any) -> T:
    """Calls into an environment. Whatever kind of vector it is in, its failure is an `EnvError`."""
    try:
        with pulse:
            return call(*arguments)
    except MillpondError:
        raise
    except (Exception, SystemExit) as error:
        raise Failure.of(error).error("") from None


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
        self,
        vector: Vector,
        policy: Policy,
        device: torch.device,
        seed: int | None = None,
        pulse: Pulse | None = None,
    ) -> None:
        self.vector, self.policy, self._device = vector, policy, device
        self._pulse = pulse or Pulse()
        self._obs = copied(calling(self._pulse, vector.reset, seed))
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
        step = calling(self._pulse, self.vector.step, action_array)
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
