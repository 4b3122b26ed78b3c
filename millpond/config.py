"""A whole config: each part's settings, and the checks that span parts."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self, TypeVar

import tomli_w

from millpond.sources import Sections
from millpond_actor.settings import ActorSettings, Assignment, EnvSettings
from millpond_core.errors import ConfigError, suggest
from millpond_core.policies.settings import POLICIES, PolicySettings
from millpond_core.run_folder import FORMAT_VERSION
from millpond_core.settings import MAIN
from millpond_learner.settings import (
    ALGORITHMS,
    ImpalaSettings,
    LearnerSettings,
    Paths,
    RunSettings,
    WorldModelSettings,
)
from millpond_replay.settings import (
    PathSettings,
    ServerSettings,
    TableSettings,
    WindowSettings,
    parse_table,
)

T = TypeVar("T")
_SECTIONS = ("run", "env", "actor", "policy", "server", "tables", "learners")
_BUILT_IN = ("actor-critic", "dynamics", "q-network", "squashed-gaussian")


@dataclass(frozen=True)
class Config:
    run: RunSettings
    env: EnvSettings
    actor: ActorSettings
    policy: PolicySettings
    server: ServerSettings
    tables: dict[str, TableSettings]
    learners: dict[str, LearnerSettings]

    @classmethod
    def parse(cls, sections: Sections) -> Self:
        tables = parse_tables(sections)
        learners = _named(sections, "learners", ALGORITHMS.parse)
        _check_pairing(tables, learners)
        policy = _policy(sections.get("policy", {}), learners[MAIN], tables[learners[MAIN].table])
        config = cls(
            RunSettings.parse(sections.get("run", {}), "run"),
            EnvSettings.parse(sections.get("env", {}), "env"),
            ActorSettings.parse(sections.get("actor", {}), "actor"),
            policy,
            parse_server(sections),
            tables,
            learners,
        )
        for name in learners:
            config._fit_learner(name)
        return config

    @property
    def assignment(self) -> Assignment:
        return Assignment(self.env, self.actor, self.policy, list(self.tables), self.run.seed)

    def to_sections(self) -> Sections:
        """With every default written out, so that it means the same to later versions."""
        sections: dict[str, Any] = {"format": FORMAT_VERSION}
        for name in _SECTIONS:
            part = getattr(self, name)
            sections[name] = (
                {key: each.to_section() for key, each in part.items()}
                if isinstance(part, dict)
                else part.to_section()
            )
        return sections

    def to_toml(self) -> str:
        try:
            return tomli_w.dumps(self.to_sections())
        except TypeError as error:
            raise ConfigError(f"a config may hold only what TOML can: {error}") from None

    def _fit_learner(self, name: str) -> None:
        """Checks it against the other sections, and tells it what it needs of them."""
        learner = self.learners[name]
        table, ours, its = self.tables[learner.table], f"learners.{name}", f"tables.{learner.table}"
        if learner.table_kind not in (None, table.kind):
            raise ConfigError(f'{learner.algorithm} needs {its}.kind = "{learner.table_kind}"')
        if self.policy.kind in _BUILT_IN and learner.policy_kind not in (None, self.policy.kind):
            raise ConfigError(f'{learner.algorithm} needs policy.kind = "{learner.policy_kind}"')
        if name == MAIN and isinstance(learner, WorldModelSettings):
            raise ConfigError(f"actors follow {ours}, so a world model needs another name")
        self.server.check("max_lanes", self.env.lanes, "config's actor", _refuse)
        self.server.check("max_batch_size", learner.batch_size, f"config's {ours}", _refuse)
        if self.env.lanes > table.capacity:
            raise ConfigError(
                f"env.lanes = {self.env.lanes} is above {its}.capacity = {table.capacity}"
            )
        if isinstance(table, WindowSettings):
            table.check_batch(learner.batch_size, learner.table)
            return
        assert isinstance(table, PathSettings)
        learner._paths = Paths(table.gamma, table.lam, self.actor.chunk_length)
        if learner.batch_size > table.capacity:
            raise ConfigError(
                f"{ours}.batch_size = {learner.batch_size} is above "
                f"{its}.capacity = {table.capacity}"
            )
        recurrent = getattr(self.policy, "core", None) is not None
        if recurrent and learner.policy_kind and not learner.takes_memory:
            raise ConfigError(f"{learner.algorithm} cannot train a policy with a core; ppo can")
        if (
            recurrent or isinstance(learner, ImpalaSettings)
        ) and learner.batch_size % self.actor.chunk_length:
            raise ConfigError(
                f"{ours}.batch_size = {learner.batch_size} is not a whole number of sequences "
                f"of actor.chunk_length = {self.actor.chunk_length}"
            )
        if learner.needs_whole_episodes and not table.whole_episodes:
            raise ConfigError(f"{learner.algorithm} needs {its}.whole_episodes = true")
        if learner.needs_critic and not getattr(self.policy, "critic", True):
            raise ConfigError(f"{learner.algorithm} needs policy.critic = true")
        if table.max_lag is not None and table.policy != MAIN:
            raise ConfigError(f'{its}.policy must be "{MAIN}", the policy that actors follow')


def parse_server(sections: Sections) -> ServerSettings:
    return ServerSettings.parse(sections.get("server", {}), "server")


def parse_tables(sections: Sections) -> dict[str, TableSettings]:
    """With [server], all that a replay server reads."""
    if (version := sections.get("format", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ConfigError(f"this config has format {version!r}, which needs a newer Millpond")
    for name in sections:
        if name not in (*_SECTIONS, "format"):
            raise ConfigError(f'unknown config section "{name}"{suggest(name, _SECTIONS)}')
    return _named(sections, "tables", parse_table)


def _refuse(reason: str) -> NoReturn:
    raise ConfigError(reason)


def _policy(values: Any, learner: LearnerSettings, table: TableSettings) -> PolicySettings:
    """Its kind and its discount default to those that go with the main learner."""
    if isinstance(values, Mapping) and learner.policy_kind:
        values = {"kind": learner.policy_kind, **values}
    policy = POLICIES.parse(values, "policy")
    if "reward_gamma" in policy.model_fields_set:
        return policy
    gamma = getattr(table, "gamma", getattr(learner, "gamma", policy.reward_gamma))
    return policy.model_copy(update={"reward_gamma": gamma})


def _named(sections: Sections, group: str, parse: Callable[[Any, str], T]) -> dict[str, T]:
    members = sections[group]
    if not isinstance(members, Mapping) or not all(
        isinstance(m, Mapping) for m in members.values()
    ):
        raise ConfigError(f"each of the {group} needs a named section, as in [{group}.NAME]")
    for name in members:
        if not re.fullmatch(r"[\w-]+", name):
            raise ConfigError(
                f'the name in "{group}.{name}" may hold only letters, digits, - and _'
            )
    return {name: parse(values, f"{group}.{name}") for name, values in members.items()}


def _check_pairing(
    tables: Mapping[str, TableSettings], learners: Mapping[str, LearnerSettings]
) -> None:
    if MAIN not in learners:
        raise ConfigError(f"a config needs [learners.{MAIN}], whose policy the actors follow")
    for name, learner in learners.items():
        if learner.table not in tables:
            known = suggest(learner.table, tables)
            raise ConfigError(f'learners.{name}.table: there is no table "{learner.table}"{known}')
    for table, settings in tables.items():
        readers = [name for name, learner in learners.items() if learner.table == table]
        if isinstance(settings, WindowSettings):
            if settings.samples_per_insert and not readers:
                raise ConfigError(
                    f'no learner reads table "{table}", so its samples_per_insert cannot be met'
                )
        elif not readers:
            raise ConfigError(
                f'no learner reads table "{table}": it would fill and stop the actors'
            )
        elif len(readers) > 1:
            raise ConfigError(
                f'learners {" and ".join(readers)} both read table "{table}", '
                "which serves each step only once: give each a table of its own"
            )
