"""What `train` and `check-env` both say of a simulator, whichever kind it is."""

from collections.abc import Callable, Iterator

import numpy as np

from millpond_actor.vectors.base import Vector
from millpond_actor.vectors.info import RAW_REWARD
from millpond_core.data.tree import Tree
from millpond_core.errors import ConfigError
from millpond_core.policies.settings import (
    ACTION_MASK,
    PRIVILEGED_GROUPS,
    NetworkSettings,
    PolicySettings,
)
from millpond_core.policies.spaces.entries import entries
from millpond_core.policies.spaces.inputs import (
    condition_entries,
    critic_only_entries,
    masked_choices,
)
from millpond_core.policies.spaces.supported import Spaces

Warn = Callable[[str], None]

_MASKS_IN_INFO = (ACTION_MASK, "action_masks", "legal_action_mask")


def check_obs_statistics(vector: Vector, is_allowed: bool, warn: Warn) -> None:
    """Refuses running statistics that scale the observations, or if `is_allowed` warns of them."""
    if not vector.traits.obs_statistics:
        return
    fault = (
        f'a wrapper of "{vector.identity.id}", such as NormalizeObservation, scales observations '
        "by statistics that are not saved with the policy, which would act wrongly without them: "
        "remove that wrapper, and set policy.normalize_obs = true"
    )
    if not is_allowed:
        raise ConfigError(fault)
    warn(fault)


def check_before_steps(
    vector: Vector, spaces: Spaces, policy: PolicySettings, allows_obs_statistics: bool, warn: Warn
) -> None:
    """Makes the checks that need no step. Raises `ConfigError` for what would spoil the policy."""
    check_obs_statistics(vector, allows_obs_statistics, warn)
    if vector.traits.reward_statistics:
        warn(
            f'a wrapper of "{vector.identity.id}", such as NormalizeReward, scales rewards by '
            "statistics that differ from actor to actor and start again at each restart: remove "
            "that wrapper, and set policy.normalize_reward = true"
        )
    if isinstance(policy, NetworkSettings):
        space = spaces.observation
        hidden = {*critic_only_entries(space, policy), *condition_entries(space, policy)}
        seen = {path[0] for path in entries(space).keys() - hidden if path}
        for group in sorted(seen.intersection(PRIVILEGED_GROUPS)):
            warn(
                f'policy.critic_only leaves out "{group}", so the policy acts on that observation, '
                "and will need it wherever it is deployed"
            )


class StepChecks:
    """Warns once of each thing that a vector's steps show, and that training can go on with."""

    def __init__(self, vector: Vector, spaces: Spaces, policy: PolicySettings, warn: Warn) -> None:
        self._vector = vector
        self._warn = warn
        self._warned: set[str] = set()
        is_masked = masked_choices(spaces, policy.action_mask)
        self._looks_for_masks = policy.action_mask is not None and not is_masked

    def check_chunk(self, columns: Tree) -> None:
        """Looks at the [T, B, ...] columns of a chunk, whose rewards are not yet scaled."""
        for warning in self._warnings(columns):
            if warning not in self._warned:
                self._warned.add(warning)
                self._warn(warning)

    def _warnings(self, columns: Tree) -> Iterator[str]:
        vector = self._vector
        if vector.lacks_final_obs and (columns["truncated"] & ~columns["terminated"]).any():
            yield (
                'the simulator gives no final observation, such as extras["final_obs"], so a '
                "truncation bootstraps from the observation that was acted on, as in rsl_rl"
            )
        is_meant = vector.traits.finite_horizon
        if vector.lacks_time_outs and not is_meant and columns["terminated"].any():
            yield (
                'the simulator gives no extras["time_outs"], so every end of an episode is a '
                "termination: if it has a time limit, give that entry"
            )
        for key in _MASKS_IN_INFO if self._looks_for_masks else ():
            if key in (vector.info_log.first_keys or ()):
                yield (
                    f'info has "{key}", but only an entry of the observation masks actions: move '
                    'it there, or set policy.action_mask = "none" if any action may be taken'
                )
        if vector.traits.wraps_rewards and RAW_REWARD in columns:
            real = ~columns.get("skip", np.zeros_like(columns["terminated"]))
            trained_on, own = (columns[name][real].sum() for name in ("reward", RAW_REWARD))
            if not np.isclose(trained_on, own, rtol=1e-3):
                yield (
                    "a wrapper changes the rewards that are trained on. Returns and until_return "
                    "count the game's own. If that wrapper defines your task's reward, put "
                    f'RecordEpisodeStatistics round it, or have it give info["{RAW_REWARD}"]'
                )
