"""What actors and learners ask of a policy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import gymnasium
from torch import Tensor, nn

from millpond_core.batch import Batch
from millpond_core.policies.normalize import RunningMoments
from millpond_core.policies.settings import POLICIES, PolicySettings
from millpond_core.spaces import Spaces
from millpond_core.tree import Tree


@dataclass(frozen=True)
class Evaluation:
    """Of a batch's recorded actions under the present weights. Each has the shape of its mask.

    It unpacks as `log_prob, entropy, value`.
    """

    log_prob: Tensor
    entropy: Tensor
    value: Tensor | None = None
    log_prob_parts: Mapping[str, Tensor] | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.log_prob, self.entropy, self.value))


class Policy(nn.Module):
    """Chooses actions. It owns its exploration and the normalisation of its inputs.

    ```
    state = policy.initial_state(lanes)
    action, fields, state = policy.act(obs, state)  # an actor records `fields` with the step
    ...
    policy.observe(batch)  # a learner, once for each batch
    log_prob, entropy, value = policy.evaluate(minibatch)
    ```
    """

    Settings: ClassVar[type[PolicySettings]] = PolicySettings
    reads: tuple[str, ...] = ("obs", "action")
    """The fields that `evaluate` and `observe` need; a learner does not fetch the others."""

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: PolicySettings,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.settings = settings
        # Actors divide rewards by the deviation of the discounted return, which learners update.
        self.return_moments = RunningMoments() if settings.normalize_reward else None

    def initial_state(self, lanes: int) -> Tree:
        """The recurrent state at an episode's start: [lanes, ...] tensors, nested or not."""
        return {}

    def act(
        self, obs: Tree, state: Tree, *, deterministic: bool = False
    ) -> tuple[Tree, dict[str, Tree], Tree]:
        """Actions for [lanes, ...] observations, fields to record, and the next state.

        PPO needs the fields `log_prob` and `value`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define act()")

    def value(self, obs: Tree, state: Tree) -> Tensor:
        """V of observations that are not acted on. Override it to spare the rest of `act`."""
        value: Tensor = self.act(obs, state)[1]["value"]
        return value

    def evaluate(self, batch: Batch) -> Evaluation:
        """A policy with recurrent state gets time-major sequences, and any other single steps."""
        raise NotImplementedError(f"{type(self).__name__} must define evaluate() to be trained")

    def observe(self, batch: Batch) -> None:
        """A chance to update running statistics, before a learner trains on `batch`."""


def has_state(state: Tree) -> bool:
    return isinstance(state, Tensor) or bool(state)


def make_policy(settings: PolicySettings, spaces: Spaces) -> Policy:
    policy: Policy = POLICIES.load(settings.kind)(spaces.observation, spaces.action, settings)
    return policy
