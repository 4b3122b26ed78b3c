"""The checks of a run with no actors, and of the learners that read a dataset."""

from collections.abc import Mapping

from millpond_actor.settings import EnvSettings, EvaluationSettings
from millpond_core.errors import ConfigError
from millpond_core.policies.settings import PolicySettings
from millpond_core.system.settings import MAIN
from millpond_learner.settings import BCSettings, LearnerSettings, RunSettings
from millpond_replay.tables.settings import TableSettings


def check_returns_have_a_source(
    run: RunSettings, env: EnvSettings, evaluation: EvaluationSettings
) -> None:
    """Refuses a run that would have to play episodes, and cannot."""
    if not env.id and (evaluation.every_steps or not run.is_offline):
        needs_it = "its evaluations need one" if run.is_offline else "its actors need one"
        raise ConfigError(
            f'config key "env.id" is required: name the environment with --env ID, since {needs_it}'
        )
    if run.is_offline and run.until_return is not None and not evaluation.every_steps:
        raise ConfigError(
            "with run.actors = 0 only evaluations give returns, so run.until_return would never be "
            'met: set evaluation.every_steps, or run.until_return = "none"'
        )


def check_gets_its_data(
    name: str,
    learner: LearnerSettings,
    tables: Mapping[str, TableSettings],
    run: RunSettings,
    policy: PolicySettings,
) -> None:
    """Refuses a learner whose tables nobody fills, or whose dataset lacks what it needs."""
    key = f"learners.{name}"
    if run.is_offline:
        _check_offline(key, learner, tables, policy)
    elif name == MAIN and isinstance(learner, BCSettings):
        raise ConfigError(
            "bc learns from a dataset, and not from its own actors: set run.actors = 0, and give "
            f"the dataset as tables.{learner.table}.load"
        )
    elif name == MAIN and not tables[learner.table].is_written_by_actors:
        raise ConfigError(
            f"{key}.table is the one that the actors fill, but tables.{learner.table} loads a "
            f"dataset: give the learner another, and set mix = {{ {learner.table} = 0.5 }}. To "
            "train on the dataset alone, set run.actors = 0"
        )


def _check_offline(
    key: str, learner: LearnerSettings, tables: Mapping[str, TableSettings], policy: PolicySettings
) -> None:
    if learner.table_kind == "path":
        raise ConfigError(
            f"{learner.algorithm} learns from the steps of its own actors, and run.actors is 0: "
            'raise that, or train on a dataset with algorithm = "bc", "dqn" or "sac"'
        )
    for table in filter(tables.__contains__, learner.table_names):
        if tables[table].is_written_by_actors:
            raise ConfigError(
                f"with run.actors = 0 nothing fills tables.{table}, so {key} would never get a "
                'batch: give that table kind = "window" and load = DATASET, or raise run.actors'
            )
    if policy.normalize_reward and not isinstance(learner, BCSettings):
        raise ConfigError(
            "policy.normalize_reward needs the returns that actors record, and run.actors is 0: "
            "set it to false"
        )
    if getattr(policy, "core", None) and learner.policy_kind:
        raise ConfigError(
            f"{learner.algorithm} with a core needs the actors' recurrent state, which a dataset "
            'lacks: set policy.core = "none", or use algorithm = "bc"'
        )
