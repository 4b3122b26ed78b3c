"""A saved policy that says what it would have done on a student's steps."""

import torch

from millpond_core.data.batch import Batch, real_steps
from millpond_core.data.tree import at, dotted, map_tree, nest
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy, act_for_env, has_state, needed_space
from millpond_core.policies.files.policy_file import load_policy
from millpond_core.policies.networks.modes import own_copy
from millpond_core.policies.spaces.entries import entries
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.run_folder import policy_file
from millpond_core.tensors.convert import device_of, filled_steps


class Teacher:
    """Loads the policy of a run's folder or of a file, onto the student's device.

    Raises:
        ConfigError: It has memory, has other actions than the student, or needs an entry that the
            student's observations lack.
    """

    def __init__(self, source: str, student: Policy) -> None:
        self._policy = load_policy(policy_file(source)).to(device_of(student))
        self._needed = entries(needed_space(self._policy), ("obs",))
        if has_state(self._policy.initial_state(1)):
            raise ConfigError(
                f"the teacher {source} has recurrent state, which the student's steps do not hold: "
                'use one without, or record its episodes and clone them with algorithm = "bc"'
            )
        actions = self._policy.action_space
        ours = Spaces(student.observation_space, student.action_space)
        if not ours.match(ours._replace(action=actions)):
            raise ConfigError(
                f"the teacher {source} has the actions {actions}, but this run has {ours.action}: "
                "give it the teacher's environment and wrappers"
            )
        recorded = entries(ours.observation, ("obs",))
        for path, space in self._needed.items():
            if not (
                path in recorded and Spaces(space, actions).match(Spaces(recorded[path], actions))
            ):
                raise ConfigError(
                    f"the teacher {source} needs {dotted(path)} as {space}, but this run observes "
                    f"{ours.observation}: give it the teacher's environment and wrappers, and hide "
                    "entries from the student with policy.critic_only"
                )

    @torch.no_grad()
    def relabel(self, batch: Batch) -> Batch:
        """Returns steps or sequences with the teacher's best actions in place of their own."""
        shape = batch.info.mask.shape
        steps = nest({path: at(batch, path) for path in self._needed})
        if len(shape) > 1:
            steps = filled_steps(steps, real_steps(batch))
        action, _ = act_for_env(self._policy, own_copy(steps["obs"]), {}, None, deterministic=True)
        action = map_tree(
            lambda best, taken: best.reshape(taken.shape).to(taken.dtype), action, batch["action"]
        )
        return Batch({**batch, "action": action}, batch.info)
