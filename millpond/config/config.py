"""A whole config: each part's settings, and the checks that span parts."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from millpond.config.games import (
    check_sides,
    owner_of_table,
    parse_agents,
    parse_self_play,
    playing_learners,
)
from millpond.config.off_policy import check_off_policy, reward_bounds
from millpond.config.offline import check_gets_its_data, check_returns_have_a_source
from millpond.config.policies import check_policy_fits, parse_learner, parse_policies
from millpond.config.sources import Sections
from millpond.config.writing import as_toml
from millpond_actor.settings import ActorSettings, Assignment, EnvSettings, EvaluationSettings, Side
from millpond_core.errors import ConfigError, suggest
from millpond_core.migrations import CONFIG_VERSION
from millpond_core.policies.opponents import SelfPlaySettings, saved_among
from millpond_core.policies.settings import PolicySettings
from millpond_core.system.run_folder import POLICY, policy_file
from millpond_core.system.settings import MAIN
from millpond_learner.reporting.waste import MAX_STALE_SHARE
from millpond_learner.settings import (
    DistillSettings,
    ImpalaSettings,
    Job,
    LearnerSettings,
    OffPolicySettings,
    PathParameters,
    RunSettings,
    WorldModelSettings,
)
from millpond_replay.settings import ServerSettings
from millpond_replay.tables.kinds import parse_table
from millpond_replay.tables.paths.settings import PathSettings
from millpond_replay.tables.settings import TableSettings
from millpond_replay.tables.windows.settings import WindowSettings

T = TypeVar("T")
_SECTIONS = ("run", "env", "actor", "policy", "evaluation", "server", "tables", "learners")
_SECTIONS_OF_A_GAME = ("agents", "self_play")
_USUAL_SAMPLES_PER_INSERT = 8  # This is a guess, for a table with no limiter.


@dataclass(frozen=True)
class Config:
    """Every section of a config, checked alone and against the others.

    Attributes:
        policies: The settings of each learner's policy: [policy], with that learner's changes.
        playing: The learners whose policies act, with the main one first.
        owners: For each table, the learner whose policy's steps it gets.
        saved_fingerprint: That of the run which is resumed, or empty for a new run.
    """

    run: RunSettings
    env: EnvSettings
    actor: ActorSettings
    policies: dict[str, PolicySettings]
    evaluation: EvaluationSettings
    server: ServerSettings
    tables: dict[str, TableSettings]
    learners: dict[str, LearnerSettings]
    agents: dict[str, str]
    self_play: SelfPlaySettings | None
    playing: list[str]
    owners: dict[str, str]
    saved_fingerprint: str = ""

    @classmethod
    def parse(cls, sections: Sections) -> Self:
        """Checks the sections that `sources.read` gave, and raises `ConfigError` for a fault."""
        tables = parse_tables(sections)
        learners = _named(sections, "learners", parse_learner)
        _check_pairing(tables, learners)
        playing = playing_learners(sections)
        owners = {table: owner_of_table(sections, table) for table in tables}
        check_sides(playing, owners, tables, learners)
        config = cls(
            policies=parse_policies(sections, playing, owners, tables, learners),
            run=RunSettings.parse(sections.get("run", {}), "run"),
            env=_parse_env(sections.get("env", {})),
            actor=ActorSettings.parse(sections.get("actor", {}), "actor"),
            evaluation=EvaluationSettings.parse(sections.get("evaluation", {}), "evaluation"),
            server=parse_server(sections),
            tables=tables,
            learners=learners,
            agents=parse_agents(sections),
            self_play=parse_self_play(sections),
            playing=playing,
            owners=owners,
        )
        if config.run.is_offline and (config.self_play or len(playing) > 1):
            raise ConfigError(
                "with run.actors = 0 nobody plays: leave [self_play] and [agents] out"
            )
        evaluated = config.evaluation.applied_to(config.env)
        check_returns_have_a_source(config.run, evaluated, config.evaluation)
        for name in learners:
            config._check_learner(name)
        return config

    @property
    def policy(self) -> PolicySettings:
        """The settings of the main learner's policy."""
        return self.policies[MAIN]

    def with_policy(self, name: str, policy: PolicySettings) -> Self:
        """Returns a copy in which the named learner's policy has these settings."""
        return replace(self, policies=self.policies | {name: policy})

    @property
    def opponents(self) -> list[str]:
        """The players that the config names and that are no learners, but for the evaluations'."""
        names = [*self.agents.values(), *(self.self_play.opponents if self.self_play else ())]
        return [name for name in dict.fromkeys(names) if name not in self.playing]

    @property
    def assignment(self) -> Assignment:
        """What an actor needs to know of the config."""
        return Assignment(
            env=self.env,
            actor=self.actor,
            sides=[*map(self._side, self.playing)],
            seed=self.run.seed,
            steps_per_actor=self.run.steps // max(self.run.actors, 1),
            agents=self.agents,
            self_play=self.self_play,
            saved_opponents=saved_among(self.opponents, self.playing),
        )

    @property
    def fingerprint(self) -> str:
        """Names the run to its servers. A resumed run keeps it, whatever keys have been added."""
        return self.saved_fingerprint or self.assignment.fingerprint

    def registered_names(self) -> list[tuple[str, str]]:
        """Returns the kind and the name of each thing in the config that a user may register."""
        scorers = filter(None, (getattr(table, "scorer", None) for table in self.tables.values()))
        envs = self.env, self.evaluation.applied_to(self.env)
        return [
            *self._names_in_saved_policies(),
            *(("environment", env.id) for env in envs),
            *(("wrapper", each["name"]) for env in envs for each in env.wrappers),
            *(("tracker", name) for name in self.run.trackers),
            *(("encoder", str(getattr(each, "encoder", ""))) for each in self.policies.values()),
            *(("policy", each.kind) for each in self.policies.values()),
            *(("opponent", name) for name in [*self.opponents, self.evaluation.against or ""]),
            *(("algorithm", learner.algorithm) for learner in self.learners.values()),
            *(("scorer", scorer["kind"]) for scorer in scorers),
        ]

    def foreseen_waste(self, name: str) -> str | None:
        """Returns a warning if the named learner is bound to let many steps go stale."""
        learner = self.learners[name]
        table = self.tables[learner.table]
        if not isinstance(table, PathSettings) or table.max_lag is None or table.whole_episodes:
            return None
        # An actor makes `least` steps at once, and goes on until a batch is full.
        least = self.env.lanes * (self.actor.chunk_length if self._takes_sequences(name) else 1)
        usable = (table.max_lag + 1) * learner.batch_size
        made = least * math.ceil(learner.batch_size / least)
        if usable >= (1 - MAX_STALE_SHARE) * made:
            return None
        cure = f"learners.{name}.batch_size to a multiple of {least:,}"
        return (
            f"with env.lanes = {self.env.lanes:,}, an actor makes {made:,} steps under one policy, "
            f"of which only {usable:,} can be trained on, so about {1 - usable / made:.0%} will be "
            f"dropped as stale: lower env.lanes, raise tables.{learner.table}.max_lag, "
            f"or set {cure}"
        )

    def job(self, name: str, folder: Path) -> Job:
        """Returns what the named learner needs to know of the config."""
        learner = self.learners[name]
        table = self.tables[learner.table]
        if isinstance(learner, OffPolicySettings):
            # A fetch must leave a limiter room for the next, and the server must serve it.
            tolerances = [getattr(self.tables[t], "tolerance", None) for t in learner.table_names]
            halves = [each / 2 for each in tolerances if each]
            learner = learner.fetching_at_most(min([self.server.max_batch_size, *halves]))
        paths = None
        if isinstance(table, PathSettings):
            paths = PathParameters(gamma=table.gamma, lam=table.lam, length=self.actor.chunk_length)
        return Job(
            name=name,
            learner=learner,
            policy=self.policies[name],
            run=self.run,
            serves_once=table.serves_once,
            paths=paths,
            expected_batches=self._expected_draws(table) / learner.batch_size,
            sequence_length=getattr(table, "window", self.actor.chunk_length),
            actor_settings=self.assignment.to_json(),
            fingerprint=self.fingerprint,
            folder=folder,
            reward_bounds=reward_bounds(name, learner, self.tables, self.env),
            draws_episodes=getattr(table, "stride", None) == "episode",
            leads=name == MAIN,
            plays=name in self.playing,
            acting_policy=self.owners[learner.table],
            start_from=self._start_of(name),
            self_play=self.self_play if name in self.playing else None,
            saved_opponents=self.assignment.saved_opponents if name == MAIN else [],
        )

    def to_sections(self) -> Sections:
        """Writes every default out, so that the result means the same to later versions."""
        sections: dict[str, Any] = {"format": CONFIG_VERSION, "fingerprint": self.fingerprint}
        for name in _SECTIONS:
            part = getattr(self, name)
            sections[name] = (
                {key: each.to_section() for key, each in part.items()}
                if isinstance(part, dict)
                else part.to_section()
            )
        for name in self.playing[1:]:
            sections["learners"][name]["policy"] = self.policies[name].to_section()
        if self.agents:
            sections["agents"] = dict(self.agents)
        if self.self_play:
            sections["self_play"] = self.self_play.to_section()
        return sections

    def to_toml(self) -> str:
        return as_toml(self.to_sections())

    def _side(self, name: str) -> Side:
        own = self._tables_of(name)
        filled = [each for each, table in own.items() if table.is_written_by_actors]
        replays = not all(table.serves_once for table in own.values())
        return Side(name, self.policies[name], filled, replays)

    def _tables_of(self, name: str) -> dict[str, TableSettings]:
        """Returns the tables that the named learner reads, or that get its policy's steps."""
        read = self.learners[name].table_names
        owner = self.owners[self.learners[name].table]
        return {n: each for n, each in self.tables.items() if n in read or self.owners[n] == owner}

    def _start_of(self, name: str) -> str | None:
        """Returns the named learner's part of `run.start_from`. A further one's is its folder."""
        source = self.run.start_from
        if not source or name == MAIN:
            return source
        has_it = name in self.playing and Path(source, name, POLICY).is_file()
        return str(Path(source, name)) if has_it else None

    def _names_in_saved_policies(self) -> Iterator[tuple[str, str]]:
        learners = self.learners.values()
        teachers = [each.teacher for each in learners if isinstance(each, DistillSettings)]
        players = saved_among([*self.opponents, self.evaluation.against or MAIN], self.playing)
        # A run that is resumed has copies of its opponents, whose originals may be gone.
        for source in [*teachers, *(each for each in players if Path(each).exists())]:
            from millpond_core.policies.files.policy_file import read_policy  # It imports torch.

            section = read_policy(policy_file(source)).section
            yield from (("encoder", section.get("encoder", "")), ("policy", section["kind"]))

    def _expected_draws(self, table: TableSettings) -> float:
        """Returns about how many steps or windows a learner draws from a table in the whole run."""
        if not isinstance(table, WindowSettings):
            return self.run.steps
        if self.run.is_offline:
            return self.run.steps / table.length
        stride = table.stride if isinstance(table.stride, int) else self.actor.chunk_length
        return self.run.steps / stride * (table.samples_per_insert or _USUAL_SAMPLES_PER_INSERT)

    def _takes_sequences(self, name: str) -> bool:
        is_recurrent = getattr(self.policies[name], "core", None) is not None
        return is_recurrent or isinstance(self.learners[name], ImpalaSettings)

    def _check_learner(self, name: str) -> None:
        """Refuses a learner that does not fit its table, the policy or the actors."""
        learner, policy = self.learners[name], self.policies[name]
        table = self.tables[learner.table]
        learner_key = f"learners.{name}"
        table_key = f"tables.{learner.table}"
        check_gets_its_data(name, learner, self.tables, self.run, policy)
        if learner.table_kind not in (None, table.kind):
            raise ConfigError(
                f'{learner.algorithm} needs {table_key}.kind = "{learner.table_kind}"'
            )
        check_policy_fits(policy, learner)
        if name == MAIN and isinstance(learner, WorldModelSettings):
            raise ConfigError(f"actors follow {learner_key}, so a world model needs another name")

        self.server.check("max_lanes", self.env.lanes, "config's actor", _refuse)
        self.server.check("max_batch_size", learner.batch_size, f"config's {learner_key}", _refuse)
        capacity = f"{table_key}.capacity = {table.capacity}"
        if self.env.lanes > table.capacity and not self.run.is_offline:
            raise ConfigError(f"env.lanes = {self.env.lanes} is above {capacity}")
        if table.serves_once and learner.batch_size > table.capacity:
            raise ConfigError(
                f"{learner_key}.batch_size = {learner.batch_size} is above {capacity}"
            )
        table.check_batch(learner.batch_size, learner.table)
        if isinstance(table, PathSettings):
            self._check_on_policy(name, table)
        if isinstance(learner, OffPolicySettings):
            check_off_policy(name, learner, self._tables_of(name), policy, self.actor.chunk_length)
            reward_bounds(name, learner, self.tables, self.env)

    def _check_on_policy(self, name: str, table: PathSettings) -> None:
        """Refuses a learner whose paths would lack what its algorithm needs."""
        learner, policy = self.learners[name], self.policies[name]
        table_key = f"tables.{learner.table}"
        is_recurrent = getattr(policy, "core", None) is not None
        if is_recurrent and learner.policy_kind and not learner.takes_memory:
            raise ConfigError(f"{learner.algorithm} cannot train a policy with a core; ppo can")
        if self._takes_sequences(name) and learner.batch_size % self.actor.chunk_length:
            raise ConfigError(
                f"learners.{name}.batch_size = {learner.batch_size} is not a whole number of "
                f"sequences of actor.chunk_length = {self.actor.chunk_length}"
            )
        if learner.needs_whole_episodes and not table.whole_episodes:
            raise ConfigError(f"{learner.algorithm} needs {table_key}.whole_episodes = true")
        if learner.needs_critic and not getattr(policy, "critic", True):
            raise ConfigError(f"{learner.algorithm} needs policy.critic = true")
        if table.max_lag is not None and table.policy != (owner := self.owners[learner.table]):
            raise ConfigError(
                f'{table_key}.policy must be "{owner}", the policy that actors follow'
            )


def parse_server(sections: Sections) -> ServerSettings:
    return ServerSettings.parse(sections.get("server", {}), "server")


def parse_tables(sections: Sections) -> dict[str, TableSettings]:
    """Checks the sections' names, and returns each table's settings."""
    known = (*_SECTIONS, *_SECTIONS_OF_A_GAME)
    for name in sections:
        if name not in (*known, "format", "fingerprint"):
            raise ConfigError(f'unknown config section "{name}"{suggest(name, known)}')
    tables = _named(sections, "tables", parse_table)
    for name, table in tables.items():
        if isinstance(table, PathSettings) and "policy" not in table.model_fields_set:
            tables[name] = table.model_copy(update={"policy": owner_of_table(sections, name)})
    return tables


def _refuse(reason: str) -> NoReturn:
    raise ConfigError(reason)


def _parse_env(values: Any) -> EnvSettings:
    """Reads [env]. Its id is empty if it has none, as a run with no actors may."""
    return EnvSettings.parse({"id": "", **values} if isinstance(values, Mapping) else values, "env")


def _named(sections: Sections, group: str, parse: Callable[[Any, str], T]) -> dict[str, T]:
    """Parses each [GROUP.NAME] section, and returns the results by name."""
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
    """Refuses a learner with no table, and a table that its learners would leave stuck."""
    if MAIN not in learners:
        raise ConfigError(f"a config needs [learners.{MAIN}], whose policy the actors follow")
    for name, learner in learners.items():
        if learner.table not in tables:
            known = suggest(learner.table, tables)
            raise ConfigError(f'learners.{name}.table: there is no table "{learner.table}"{known}')
    for table, settings in tables.items():
        readers = [name for name, learner in learners.items() if table in learner.table_names]
        settings.check_readers(readers, table)
