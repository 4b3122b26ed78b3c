"""Lets a policy act in a vector, one step at a time. Training and evaluation both use it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from millpond_actor.heartbeat import Heartbeat
from millpond_actor.stepping.acting import Acting, to_tensors
from millpond_actor.vectors.base import Flags, Step, Vector, copied, games_over
from millpond_actor.vectors.failure import Failure
from millpond_core.data.arrays import to_numpy
from millpond_core.data.tree import Tree, map_tree
from millpond_core.errors import MillpondError
from millpond_core.execution.runner import Runner
from millpond_core.policies.base import Policy, has_state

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
        raise Failure.of(error).as_error() from error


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

    Attributes:
        acting: Runs the policy, which is eagerly unless a `runner` is given.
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
        self.acting = Acting(policy, device, vector.lanes, runner)
        self.obs = copied(call_env(self.heartbeat, vector.reset, seed))
        self._uploaded: Tree | None = None
        self._first: Any = np.ones(vector.lanes, bool)
        self.state = self.acting.initial_state()
        self._is_recurrent = has_state(self.state)

    def warm_up(self) -> None:
        """Has the runner record what a move calls."""
        self.acting.warm_up(self.obs, self._first)

    def uploaded_obs(self) -> Tree:
        """Returns `obs` on the device. The next move acts on that copy, and makes no other."""
        if self._uploaded is None:
            self._uploaded = map_tree(self.acting.copy_on_device, to_tensors(self.obs))
        return self._uploaded

    def move(self, deterministic: bool = False) -> Move:
        """Has the policy choose an action for each lane, and takes those."""
        obs, first = self.obs, self._first
        seen = to_tensors(obs) if self._uploaded is None else self._uploaded
        self._uploaded = None
        action, fields, state = self.acting.act(seen, self.state, deterministic)
        action, step = self._step(action)
        self._first = step.terminated | step.truncated
        if step.skip is not None:
            self._first |= step.skip
        if self._is_recurrent:
            self.state = self.acting.restarted(self._first, state)
        return Move(obs, first, action, fields, state, step)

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
