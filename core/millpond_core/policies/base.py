"""What actors and learners ask of a policy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from millpond_core.data.arrays import to_numpy
from millpond_core.data.batch import Batch
from millpond_core.data.tree import KeyPath, Tree, flatten, map_tree, nest
from millpond_core.errors import MillpondError
from millpond_core.policies.networks.modes import as_when_acting
from millpond_core.policies.networks.normalize import RunningMoments
from millpond_core.policies.settings import POLICIES, PolicySettings
from millpond_core.policies.spaces.deployment import as_batch, fitted, without_entries
from millpond_core.policies.spaces.entries import Space, placeholder, row_of, to_env
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.tensors.convert import device_of, where_lanes


@dataclass(frozen=True)
class Evaluation:
    """How a policy's present weights rate the actions that a batch recorded.

    Each tensor has the shape of the batch's mask: [N] for single steps, or [T, B] for sequences.
    It unpacks as `log_prob, entropy, value`.

    Attributes:
        log_prob: The log-probability of each recorded action.
        entropy: The entropy of the distribution over actions at each step.
        value: The value of each observation, or None if the policy has no critic.
        log_prob_parts: For `Branching` actions, the terms that add up to `log_prob`, by name.
    """

    log_prob: Tensor
    entropy: Tensor
    value: Tensor | None = None
    log_prob_parts: Mapping[str, Tensor] | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.log_prob, self.entropy, self.value))


class Policy(nn.Module):
    """Chooses actions. It owns its exploration and the normalisation of its inputs.

    Subclass it, and give the class a name with `millpond.register_policy`.

    ```
    state = policy.initial_state(lanes)
    action, fields, state = policy.act(obs, state)  # An actor records `fields` with the step.
    ...
    policy.observe(batch)  # A learner calls this once for each batch.
    log_prob, entropy, value = policy.evaluate(minibatch)
    ```

    Args:
        observation_space: The observation space of one lane, which is one copy of the environment.
        action_space: The action space of one lane.
        settings: The config's [policy] section, as an instance of `Settings`.

    Attributes:
        Settings: The model that the [policy] section is read with.
        static: Set it to True in your class to promise that the methods which act and train keep no
            Python state and do not branch on a tensor. They can then be compiled, or run as a
            CUDA graph. A subclass must make the promise again.
        reads: The fields that `evaluate` and `observe` need. A learner does not fetch the others.
        return_moments: The moments of the discounted return, or None unless `normalize_reward` is
            set. Learners update them, and rewards are scaled by them.
    """

    Settings: ClassVar[type[PolicySettings]] = PolicySettings
    static: ClassVar[bool] = False
    reads: tuple[str, ...] = ("obs", "action")
    _critic_only: frozenset[KeyPath] = frozenset()  # The entries that `act` does without.

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: PolicySettings,
    ) -> None:
        super().__init__()
        self.observation_space = observation_space
        self.action_space = action_space
        self.settings = settings
        self.return_moments = RunningMoments() if settings.normalize_reward else None

    def initial_state(self, lanes: int) -> Tree:
        """Returns the recurrent state at the start of an episode.

        Args:
            lanes: How many lanes the state is for.

        Returns:
            [lanes, ...] tensors, nested or not. A policy with no memory returns an empty dict.
        """
        return {}

    def act(
        self, obs: Tree, state: Tree, *, deterministic: bool = False
    ) -> tuple[Tree, dict[str, Tree], Tree]:
        """Chooses an action for each lane. Every policy that acts must define this.

        Args:
            obs: [lanes, ...] tensors, nested as the observation space is.
            state: The recurrent state, from `initial_state` or from the last call.
            deterministic: Whether to take the best action instead of exploring.

        Returns:
            `(action, fields, state)`, all made of [lanes, ...] tensors. `fields` are recorded with
            the step, by name; PPO needs `log_prob` and `value`. `state` is for the next call.
        """
        raise NotImplementedError(f"{type(self).__name__} must define act()")

    def value(self, obs: Tree, state: Tree) -> Tensor:
        """Estimates the value of observations that are not acted on, such as an episode's last.

        By default it takes the field `value` from `act`. Override it to spare the rest of `act`.

        Args:
            obs: [N, ...] tensors, nested as the observation space is.
            state: The recurrent state that goes with each observation, [N, ...].

        Returns:
            The values, [N].
        """
        value: Tensor = self.act(obs, state)[1]["value"]
        return value

    def evaluate(self, batch: Batch) -> Evaluation:
        """Rates a batch's recorded actions, with gradients. On-policy algorithms need this.

        Args:
            batch: The fields in `reads`. A policy with recurrent state gets [T, B, ...] sequences,
                with their first states in `batch.info.state`. Any other gets [N, ...] steps.

        Returns:
            The log-probabilities, entropies and values, each [T, B] or [N].
        """
        raise NotImplementedError(f"{type(self).__name__} must define evaluate() to be trained")

    def observe(self, batch: Batch) -> None:
        """Updates running statistics before a learner trains on a batch. The default does nothing.

        Args:
            batch: The steps that the learner is about to train on.
        """

    def predict(
        self,
        obs: Any,
        state: Tree | None = None,
        *,
        episode_start: Any = None,
        deterministic: bool = True,
    ) -> tuple[Any, Tree | None]:
        """Chooses an action that is ready for `env.step`. It takes and gives NumPy arrays.

        ```
        state = None
        while ...:
            action, state = policy.predict(obs, state)
            obs, reward, terminated, truncated, info = env.step(action)
        ```

        Args:
            obs: One observation as an environment gives it, or a batch as a Gymnasium vector does.
                Entries that only the critic sees may be missing. Those of `env.drop_obs`
                are ignored.
            state: What the last call returned, or None at the start of an episode.
            episode_start: For a batch, [N] flags of the lanes whose `obs` is an episode's first.
                Their memory starts afresh.
            deterministic: Whether to take the best action instead of exploring.

        Returns:
            `(action, state)`. The action is clipped to its space. The state is None for a policy
            with no memory.

        Raises:
            MillpondError: The observation does not fit its space, or the state the observation.
                Another dtype is taken only if the numbers keep their meaning.
        """
        return _predict(self, obs, state, episode_start, deterministic)

    def _act_without_fields(self, obs: Tree, state: Tree, deterministic: bool) -> tuple[Tree, Tree]:
        """Returns `act`'s action and state. A subclass may spare the work of the fields."""
        action, _, state = self.act(obs, state, deterministic=deterministic)
        return action, state


class PaddingAwarePolicy(Policy):
    """A policy whose `observe` skips padding itself, since cutting that out makes a GPU wait."""

    def observe(self, batch: Batch, real: Tensor | None = None) -> None:
        """Takes [N, ...] steps, and [N] flags that are false for padding."""


def has_state(state: Tree) -> bool:
    """Returns whether a recurrent state holds any tensor."""
    return isinstance(state, Tensor) or bool(state)


def make_policy(settings: PolicySettings, spaces: Spaces) -> Policy:
    """Returns a new policy of the kind that `settings` names."""
    policy: Policy = POLICIES.load(settings.kind)(spaces.observation, spaces.action, settings)
    if any(map(_has_unfinished_weights, policy.modules())):
        obs = map_tree(
            lambda leaf: torch.tensor(np.stack([leaf] * 2)), placeholder(spaces.observation)
        )
        with torch.no_grad(), as_when_acting(policy):
            policy.act(obs, policy.initial_state(2))
    return policy


def needed_space(policy: Policy) -> Space:
    """Returns the observation space without the entries that only the critic sees."""
    return without_entries(policy.observation_space, policy._critic_only)


def act_for_env(
    policy: Policy, obs: Tree, state: Tree, episode_start: Tensor | None, deterministic: bool
) -> tuple[Tree, Tree]:
    """Returns actions that lie in the action space, and the next state. All are [N, ...] tensors.

    Where `episode_start` is set, the policy's initial state takes the place of `state`.
    `Policy.predict` and the exported files both go through this, so that they agree.
    """
    if episode_start is not None:
        fresh = map_tree(lambda leaf: leaf.to(episode_start.device), policy.initial_state(1))
        state = where_lanes(episode_start, fresh, state)
    action, state = policy._act_without_fields(obs, state, deterministic)
    return fitted(policy.action_space, action), state


@torch.no_grad()
def _predict(
    policy: Policy, obs: Any, state: Tree | None, episode_start: Any, deterministic: bool
) -> tuple[Any, Tree | None]:
    arrays, is_batch = as_batch(needed_space(policy), obs)
    count = len(next(iter(arrays.values())))
    device = device_of(policy)

    def on_device(array: Any) -> Tensor:
        return torch.tensor(array, device=device)

    initial = map_tree(lambda leaf: leaf.to(device, copy=True), policy.initial_state(count))
    if state is None:
        state = initial
    else:
        state = map_tree(lambda leaf: on_device(leaf if is_batch else np.array([leaf])), state)
        if map_tree(Tensor.size, state) != map_tree(Tensor.size, initial):
            raise MillpondError(
                "this state does not go with these observations: give the one that the last call "
                "returned, or None to start"
            )
    starts = None
    if episode_start is not None:
        starts = on_device(np.broadcast_to(episode_start, count).astype(bool))
    with as_when_acting(policy):
        tensors = map_tree(on_device, nest(arrays))
        action, state = act_for_env(policy, tensors, state, starts, deterministic)

    action, state = map_tree(to_numpy, action), map_tree(to_numpy, state)
    if not is_batch:
        action, state = row_of(action, 0), row_of(state, 0)
    return to_env(policy.action_space, action, is_batch), state if flatten(state) else None


def _has_unfinished_weights(module: nn.Module) -> bool:
    """Tells whether a module must run once before it can be optimised or copied.

    A lazy layer gets its sizes from that run. `torch.nn.utils.weight_norm` starts with a weight
    that has an autograd graph and cannot be copied, which a run without gradients replaces.
    """
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    keeps_a_graph = any(getattr(each, "grad_fn", None) for each in vars(module).values())
    return keeps_a_graph or any(map(nn.parameter.is_lazy, tensors))
