"""The checks between a built-in off-policy learner and its window tables."""

import math
from collections.abc import Mapping
from itertools import permutations

from millpond_actor.settings import EnvSettings
from millpond_core.client.batches.mixing import split_size
from millpond_core.errors import ConfigError, suggest
from millpond_core.policies.settings import PolicySettings
from millpond_learner.settings import (
    BCSettings,
    DQNSettings,
    LearnerSettings,
    OffPolicySettings,
    TDSettings,
)
from millpond_replay.tables.settings import TableSettings
from millpond_replay.tables.windows.settings import WindowSettings

_SCOREKEEPER = "RecordEpisodeStatistics"


def check_off_policy(
    name: str,
    learner: OffPolicySettings,
    tables: Mapping[str, TableSettings],
    policy: PolicySettings,
    chunk_length: int,
) -> None:
    """Refuses windows that the learner of this name would misread."""
    key = f"learners.{name}"
    table = tables[learner.table]
    assert isinstance(table, WindowSettings)
    is_recurrent = isinstance(learner, DQNSettings) and getattr(policy, "core", None) is not None
    if table.history or table.episode_ends == "cross":
        raise ConfigError(
            f"{learner.algorithm} takes a window to be steps of one episode with nothing before "
            f'them: set tables.{learner.table}.history = 0 and episode_ends = "pad"'
        )
    if isinstance(learner, BCSettings) and getattr(policy, "core", None):
        learner.check_can_train_memory(learner.table, table.stride == "episode")
    if not isinstance(learner, TDSettings):
        return
    if isinstance(learner, DQNSettings) and is_recurrent:
        _check_recurrent(key, learner, table, chunk_length)
    elif isinstance(learner, DQNSettings) and (learner.burn_in or learner.n_steps):
        raise ConfigError(
            f"{key}.burn_in and n_steps are for a policy with a core: without one, leave them out, "
            f"and set the n of the returns as tables.{learner.table}.window"
        )
    else:
        _check_transitions(learner.algorithm, learner.table, table)
    if learner.mix:
        _check_mix(key, learner, tables, policy)


def reward_bounds(
    name: str, learner: LearnerSettings, tables: Mapping[str, TableSettings], env: EnvSettings
) -> tuple[float, float]:
    """Returns what `env.wrappers` clip rewards to, if the learner must do so for a dataset's.

    Raises:
        ConfigError: A wrapper changes rewards in some other way.
    """
    bounds = -math.inf, math.inf
    if not (isinstance(learner, TDSettings) and learner.mix_rewards == "game"):
        return bounds
    if all(tables[table].is_written_by_actors for table in learner.table_names):
        return bounds

    from gymnasium import RewardWrapper, wrappers

    from millpond_actor.adapters.named_wrappers import WRAPPERS

    # What the innermost RecordEpisodeStatistics records is the game's own score.
    names = [each["name"] for each in env.wrappers]
    first = names.index(_SCOREKEEPER) if _SCOREKEEPER in names else 0
    for keys in env.wrappers[first:]:
        wrapper = WRAPPERS.get(keys["name"]) or getattr(wrappers, keys["name"], None)
        if wrapper is wrappers.ClipReward:
            low = -math.inf if keys.get("min_reward") is None else keys["min_reward"]
            high = math.inf if keys.get("max_reward") is None else keys["max_reward"]
            bounds = min(max(bounds[0], low), high), min(max(bounds[1], low), high)
        elif isinstance(wrapper, type) and issubclass(
            wrapper, RewardWrapper | wrappers.NormalizeReward
        ):
            raise ConfigError(
                f'the wrapper "{keys["name"]}" would change the actors\' rewards, and not those of '
                f"learners.{name}.mix: {TDSettings.cure_for_mixed_rewards(name)}"
            )
    return bounds


def _check_transitions(algorithm: str, name: str, table: WindowSettings) -> None:
    if (table.stride, table.episode_ends, table.history) != (1, "pad", 0):
        raise ConfigError(
            f"{algorithm} without a core trains on the first step of each window, so every step "
            f'must start one: set tables.{name}.stride = 1, episode_ends = "pad" and history = 0'
        )


def _check_recurrent(
    key: str, learner: DQNSettings, table: WindowSettings, chunk_length: int
) -> None:
    table_key = f"tables.{learner.table}"
    if (table.stride, table.episode_ends) != ("chunk", "pad"):
        raise ConfigError(
            "dqn with a core needs the actor's state and the ends of episodes: "
            f'set {table_key}.stride = "chunk" and episode_ends = "pad"'
        )
    if table.window < learner.burn_in + chunk_length:
        raise ConfigError(
            f"a window starts every actor.chunk_length = {chunk_length} steps, and its first "
            f"{key}.burn_in = {learner.burn_in} are not trained on, so some steps never would be: "
            f"raise {table_key}.window to {learner.burn_in + chunk_length} or more"
        )
    if learner.mix:
        raise ConfigError(f"{key}.mix cannot go with a core, since a dataset has no state for it")


def _check_mix(
    key: str, learner: TDSettings, tables: Mapping[str, TableSettings], policy: PolicySettings
) -> None:
    if policy.normalize_reward:
        raise ConfigError(
            f"policy.normalize_reward would scale the actors' rewards and not those of {key}.mix: "
            "set it to false"
        )
    own = tables[learner.table]
    assert isinstance(own, WindowSettings)
    for name in learner.mix:
        if name not in tables:
            raise ConfigError(f'{key}.mix: there is no table "{name}"{suggest(name, tables)}')
        other = tables[name]
        if not isinstance(other, WindowSettings) or other.window != own.window:
            raise ConfigError(
                f'{key}.mix needs tables.{name}.kind = "window" and window = {own.window}, '
                f"as tables.{learner.table} has"
            )
        _check_transitions(learner.algorithm, name, other)
    _check_limiters_agree(key, learner, tables)


def _check_limiters_agree(
    key: str, learner: TDSettings, tables: Mapping[str, TableSettings]
) -> None:
    """Refuses a mix in which one table could hold the actors while another holds the learner."""
    if any(each.serves_once for each in tables.values()):
        return  # A path table sets the actors' pace, and no limiter holds them.
    assert isinstance(learner.sampled_tables, dict)
    size = learner.batch_size * learner.batches_per_fetch
    counts = split_size(learner.sampled_tables, size, shards=1)
    filled = {
        name: table
        for name in counts
        if isinstance(table := tables[name], WindowSettings) and table.is_written_by_actors
    }
    for (name, table), (other_name, other) in permutations(filled.items(), 2):
        if not (rate := table.samples_per_insert):
            continue
        blocks = f"tables.{name} would hold the actors while tables.{other_name} holds {key}"
        most = table.min_size + int((table.tolerance or counts[name]) / rate)
        if other.min_size > most:
            raise ConfigError(f"{blocks}: lower tables.{other_name}.min_size to {most:,} or less")
        needed = rate * counts[other_name] / counts[name]
        if other.samples_per_insert and other.samples_per_insert < needed * (1 - 1e-9):
            raise ConfigError(
                f"{blocks}, since their samples_per_insert do not match their shares of a batch: "
                f"set that key, and tolerance, for only one of them"
            )
