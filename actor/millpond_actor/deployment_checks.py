"""Finds what a policy would depend on in training, and lack where it is deployed."""

from collections.abc import Callable
from typing import NamedTuple

import gymnasium

from millpond_actor.adapters.wrappers import OBSERVATION_STATISTICS, REWARD_STATISTICS
from millpond_actor.vectors.base import Vector
from millpond_core.errors import ConfigError
from millpond_core.policies.settings import ActorCriticSettings, PolicySettings


class WrapperWarnings(NamedTuple):
    """What to tell the user of the wrappers that normalise observations or rewards, if any do."""

    observations: str | None
    rewards: str | None


def outside_state(vector: Vector) -> WrapperWarnings:
    """Describes running statistics that an environment keeps, and that no policy file has."""
    name = f'a wrapper of "{vector.identity.id}", such as'
    observations = (
        f"{name} NormalizeObservation, scales observations by statistics that are not saved with "
        "the policy, which would act wrongly without them: remove that wrapper, and set "
        "policy.normalize_obs = true"
    )
    rewards = (
        f"{name} NormalizeReward, scales rewards by statistics that differ from actor to actor and "
        "start again at each restart: remove that wrapper, and set policy.normalize_reward = true"
    )
    return WrapperWarnings(
        observations if OBSERVATION_STATISTICS in vector.running_statistics else None,
        rewards if REWARD_STATISTICS in vector.running_statistics else None,
    )


def check_outside_state(vector: Vector, is_allowed: bool, warn: Callable[[str], None]) -> None:
    """Warns of a wrapper's statistics. Those of observations are refused, unless `is_allowed`."""
    state = outside_state(vector)
    if state.observations and not is_allowed:
        raise ConfigError(state.observations)
    for fault in filter(None, state):
        warn(fault)


def warn_of_privileged_groups(
    vector: Vector, policy: PolicySettings, warn: Callable[[str], None]
) -> None:
    """Warns if a built-in policy would act on a group that simulators mean for the critic."""
    space = vector.spaces.observation
    if not (isinstance(policy, ActorCriticSettings) and isinstance(space, gymnasium.spaces.Dict)):
        return
    for group in {"critic", "privileged"} & set(space.keys()) - set(policy.critic_only):
        warn(
            f'the policy acts on the observation "{group}" too, and so will need it wherever it is '
            f'deployed: if that is for the critic alone, set policy.critic_only = ["{group}"]'
        )
