"""Lets a policy act in a vector, one step at a time. Training and evaluation both use it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch

from millpond_actor.heartbeat import Heartbeat
from millpond_actor.vectors.base import Flags, Step, Vector, copied
from millpond_actor.vectors.failure import Failure
from millpond_core.data.arrays import Array, to_numpy
from millpond_core.data.tree import Tree, map_tree
from millpond_core.errors import MillpondError
from millpond_core.policies.base import Policy, has_state
from millpond_core.policies.modes import is_built_in, own_copy
from millpond_core.tensors.convert import to_tensor, where_lanes

if TYPE_CHECKING:
    from millpond_actor.fast_acting import FastActing

T = TypeVar("T")


def call_env(heartbeat: Heartbeat, call: Callable[..., T], *arguments: Any) -> T:
    """Calls into an environment, where the watchdog can see if it hangs.

    Whatever kind of vector it is in, an exception that is not ours is raised as an `EnvError`.
    """
    try:
        with heartbeat:
            return call(*arguments)
    except MillpondError:
        raise
    except (Exception, SystemExit) as error:
        raise Failure.of(error).as_error() from None


class Move(NamedTuple):
    """One step of every lane, with what the policy saw and did.

    Attributes:
        obs: The observations that were acted on.
        first: The lanes whose episode starts with `obs`.
        action: The actions as the policy drew them, before any clipping.
        fields: What the policy wants recorded.
        state_after: The recurrent state that goes with `step.next_obs`, from before any reset.
        step: What the vector returned.
    """

    obs: Tree
    first: Flags
    action: Tree
    fields: dict[str, Tree]
    state_after: Tree
    step: Step


class Driver:
    """Resets a vector, and then keeps each lane's observation and recurrent state.

    Autograd is off only while the policy runs, so an environment may use it. If `fast` is given, it
    explores in the policy's place.

    Attributes:
        obs: The observations for the next move.
        state: The recurrent state for the next move.
        heartbeat: Calls into the environment go inside it.
    """

    def __init__(
        self,
        vector: Vector,
        policy: Policy,
        device: torch.device,
        seed: int | None = None,
        heartbeat: Heartbeat | None = None,
        fast: "FastActing | None" = None,
    ) -> None:
        self._fast = fast
        self.vector = vector
        self.policy = policy
        self._device = device
        self.heartbeat = heartbeat or Heartbeat()
        # Inference mode is quicker, but a user's policy may keep tensors, or turn autograd on.
        self._no_autograd = torch.inference_mode if is_built_in(policy) else torch.no_grad
        self.obs = copied(call_env(self.heartbeat, vector.reset, seed))
        self._first = np.ones(vector.lanes, bool)
        self.state = self.initial_state()

    def value(self, obs: Tree, state: Tree) -> Array:
        """Returns the policy's values of [N, ...] observations that it does not act on."""
        return to_numpy(self.value_on_device(self._tensors(obs), state))

    def value_on_device(self, obs: Tree, state: Tree) -> torch.Tensor:
        """Does what `value` does, with tensors on the policy's device."""
        with self._no_autograd():
            return self.policy.value(own_copy(self.policy, obs), own_copy(self.policy, state))

    def act(self, obs: Tree, deterministic: bool = False) -> tuple[Tree, dict[str, Tree], Tree]:
        """Calls the policy's `act` with tensors on its device, and with the present state."""
        # Only evaluation asks for it, so a policy that is only trained need not take the keyword.
        options = {"deterministic": True} if deterministic else {}
        with self._no_autograd():
            return self.policy.act(own_copy(self.policy, obs), self.state, **options)

    def move(self, deterministic: bool = False) -> Move:
        """Has the policy choose an action for each lane, and takes those."""
        obs = self.obs
        first = self._first
        if self._fast and not deterministic:
            action_array, fields = self._fast.act(obs)
            state = self.state
        else:
            action, fields, state = self.act(self._tensors(obs), deterministic)
            action_array = map_tree(to_numpy, action)
        step = call_env(self.heartbeat, self.vector.step, action_array)
        self.obs = copied(step.obs)
        self.state = state
        self._first = step.terminated | step.truncated
        if step.skip is not None:
            self._first |= step.skip
        if has_state(state) and self._first.any():
            self.state = where_lanes(self._tensors(self._first), self.initial_state(), state)
        return Move(obs, first, action_array, fields, state, step)

    @torch.no_grad()
    def initial_state(self) -> Tree:
        """Returns the state with which every lane would start an episode."""
        state = self.policy.initial_state(self.vector.lanes)
        if not has_state(state):
            return state
        # The initial state may be a parameter, and `act` may write to a state, so this is a copy.
        return map_tree(lambda leaf: leaf.to(self._device, copy=True), state)

    def _tensors(self, arrays: Tree) -> Tree:
        if self._device.type == "cpu":
            return map_tree(to_tensor, arrays)
        return map_tree(lambda array: to_tensor(array).to(self._device), arrays)
