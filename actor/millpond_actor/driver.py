"""Lets a policy act in a vector, one step at a time. Training and evaluation both use it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from millpond_actor.heartbeat import Heartbeat
from millpond_actor.vectors.base import Flags, Step, Vector, copied, games_over
from millpond_actor.vectors.failure import Failure
from millpond_core.data.arrays import to_numpy
from millpond_core.data.tree import Tree, flatten, map_tree
from millpond_core.errors import MillpondError
from millpond_core.execution.inductor import undone
from millpond_core.execution.runner import CALLS_TO_RECORD, Runner
from millpond_core.policies.base import Policy, has_state
from millpond_core.policies.entries import row_of
from millpond_core.policies.modes import own_copy
from millpond_core.tensors.convert import to_tensor, where_lanes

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
    """One step of every lane, with what the policy saw and did. The next move may overwrite it.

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

    Autograd is off only while the policy runs, so an environment may use it. The policy runs
    eagerly unless a `runner` is given.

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
        runner: Runner | None = None,
    ) -> None:
        self.vector = vector
        self.policy = policy
        self.device = device
        self.heartbeat = heartbeat or Heartbeat()
        self._runner = runner or Runner(device)
        self.obs = copied(call_env(self.heartbeat, vector.reset, seed))
        self._uploaded: Tree | None = None
        self._first: Any = np.ones(vector.lanes, bool)
        self.state = self._initial_state()
        self._is_recurrent = has_state(self.state)

    @torch.no_grad()
    def warm_up(self) -> None:
        """Has the runner record what a move calls, and then undoes all that those calls did."""
        with undone(self.policy.buffers(), self.device):
            for _ in range(CALLS_TO_RECORD):
                self._runner.run(self._act, to_tensors(self.obs), own_copy(self.state), False)
                if self._is_recurrent:
                    self._runner.run(self._restarted, to_tensors(self._first), self.state)

    def uploaded_obs(self) -> Tree:
        """Returns `obs` on the device. The next move acts on that copy, and makes no other."""
        if self._uploaded is None:
            self._uploaded = map_tree(self._copy_on_device, to_tensors(self.obs))
        return self._uploaded

    def move(self, deterministic: bool = False) -> Move:
        """Has the policy choose an action for each lane, and takes those."""
        obs, first = self.obs, self._first
        run = self._runner.run
        seen = to_tensors(obs) if self._uploaded is None else self._uploaded
        self._uploaded = None
        action, fields, state = run(self._act, seen, self.state, deterministic)
        action, step = self._step(action)
        self._first = step.terminated | step.truncated
        if step.skip is not None:
            self._first |= step.skip
        if self._is_recurrent:
            self.state = run(self._restarted, to_tensors(self._first), state)
        return Move(obs, first, action, fields, state, step)

    @torch.no_grad()
    def value(self, obs: Tree, state: Tree) -> torch.Tensor:
        """Returns the policy's values of [N, ...] observations that it does not act on."""
        copies = map_tree(
            self._copy_on_device, {"obs": to_tensors(obs), "state": to_tensors(state)}
        )
        return self.policy.value(copies["obs"], copies["state"])

    def values_of_steps(self, obs: Tree, states: Tree) -> torch.Tensor:
        """Does what `value` does for [T, B, ...] tensors, one step of all the lanes at a time."""
        length = len(next(iter(flatten(obs).values())))
        steps = ((row_of(obs, t), row_of(states, t)) for t in range(length))
        return torch.stack([self._runner.run(self.value, *each).clone() for each in steps])

    def log_info(self, step: Step) -> None:
        """Counts a step of training in the vector's `info_log`."""
        if self.vector.info_log.keys:
            self.vector.info_log.count(games_over(step))

    def finish_chunk(self, columns: Tree) -> dict[str, Tree]:
        """Completes a chunk's arrays. Returns any entries of `info` that its moves have lacked."""
        return {}

    def _step(self, action: Tree) -> tuple[Tree, Step]:
        """Steps the vector. Returns the action in the form that it took, and the step."""
        action = map_tree(to_numpy, action)
        step = call_env(self.heartbeat, self.vector.step, action)
        self.obs = copied(step.obs)
        return action, step

    def _act(self, obs: Tree, state: Tree, deterministic: bool) -> tuple[Tree, Tree, Tree]:
        # Only evaluation asks for it, so a policy that is only trained need not take the keyword.
        options = {"deterministic": True} if deterministic else {}
        with torch.no_grad():
            return self.policy.act(own_copy(obs), state, **options)

    def _restarted(self, lanes: torch.Tensor, state: Tree) -> Tree:
        """Returns the recurrent state, with the initial one in the marked lanes."""
        return where_lanes(lanes, self._initial_state(), state)

    def _initial_state(self) -> Tree:
        # The initial state may be a parameter, and `act` may write to a state, so this is a copy.
        with torch.no_grad(), self.device:
            return map_tree(self._copy_on_device, self.policy.initial_state(self.vector.lanes))

    def _copy_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=True, copy=True)


def to_tensors(tree: Tree) -> Tree:
    """Returns nested arrays as tensors that share their memory. Tensors stay as they are."""
    return map_tree(lambda leaf: to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)
