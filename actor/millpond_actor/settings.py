"""The actor's sections of a config, and the form in which a learner hands them on."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from pydantic import Field, field_validator

from millpond_core.errors import ConfigError
from millpond_core.execution.settings import Compile, Precision
from millpond_core.policies.opponents import SelfPlaySettings
from millpond_core.policies.settings import POLICIES, PolicySettings
from millpond_core.system.settings import DEFAULT_CHUNK_LENGTH, DEVICE_PATTERN, Settings

FORMAT_VERSION = 4
"""The version of an `Assignment` as JSON. An actor takes no other."""

MAX_EVALUATED_STEPS = 100_000
"""By default, an evaluation cuts an episode after this many steps."""

Runner: TypeAlias = Literal["auto", "sequential", "threads", "processes"]


class EnvSettings(Settings):
    """The [env] section: which environment to make, and how many lanes of it each actor has."""

    id: str
    backend: Literal["gymnasium", "gymnasium-vector", "envpool"] = "gymnasium"
    lanes: int = Field(64, ge=1)
    kwargs: dict[str, Any] = Field(default_factory=dict)
    options: dict[str, Any] = Field(default_factory=dict)
    record_info: tuple[str, ...] = ()
    log_info: tuple[str, ...] = ()
    drop_obs: tuple[str, ...] = ()
    wrappers: tuple[dict[str, Any], ...] = ()
    prefer_vector: bool = False
    ints_as_floats: bool = True
    whole_games: bool = True
    see_into_vectors: bool = True
    allow_obs_statistics: bool = False
    clip_as_range: bool = False
    masks_from_info: bool = True

    @field_validator("wrappers", mode="before")
    @classmethod
    def _as_tables(cls, given: Any) -> Any:
        """Takes a bare name for a wrapper with no keywords."""
        items = given if isinstance(given, list | tuple) else [None]
        tables = [{"name": each} if isinstance(each, str) else each for each in items]
        if not all(isinstance(t, Mapping) and isinstance(t.get("name"), str) for t in tables):
            raise ValueError(
                'should list wrappers, as in ["ClipAction", { name = "TimeLimit", '
                "max_episode_steps = 100 }]"
            )
        return tables

    @field_validator("id")
    @classmethod
    def _names_no_module(cls, id: str) -> str:
        # Gymnasium would import what stands before the colon, and ids arrive over the network.
        if ":" in id:
            raise ValueError("an id may not name a module; give the module to --plugin instead")
        return id


class ActorSettings(Settings):
    """The [actor] section: how an actor steps its lanes. Each actor's flags can override it."""

    chunk_length: int = Field(DEFAULT_CHUNK_LENGTH, ge=1)
    device: str = Field("cpu", pattern=DEVICE_PATTERN)
    compile: Compile = "auto"
    precision: Precision = "auto"
    runner: Runner = "auto"
    workers: int = Field(1, ge=1)
    hang_seconds: float | None = Field(300.0, gt=0)
    max_failures: int = Field(5, ge=1)


class EvaluationSettings(Settings):
    """The [evaluation] section: how the newest policy is tried beside training."""

    every_steps: int | None = Field(None, ge=1)
    episodes: int = Field(20, ge=1)
    lanes: int | None = Field(None, ge=1)
    max_steps: int = Field(MAX_EVALUATED_STEPS, ge=1)
    against: str | None = Field(None, min_length=1)
    env: dict[str, Any] = Field(default_factory=dict)
    video: bool = False

    def applied_to(self, env: EnvSettings) -> EnvSettings:
        """Returns the run's [env] with this section's changes.

        Keywords and options are changed one by one, unless the environment is another.
        """
        keys = dict(env) | self.env
        for name in ("kwargs", "options"):
            own = self.env.get(name, {})
            is_merged = keys["id"] == env.id and isinstance(own, Mapping)
            keys[name] = getattr(env, name) | own if is_merged else own
        return EnvSettings.parse(keys, "evaluation.env")


class Side(NamedTuple):
    """A learner whose policy acts.

    Attributes:
        name: That of the learner, and of the policy that it publishes.
        policy: The settings of its policy.
        tables: Where the steps of its policy go.
        replays: Whether any of those serves a step more than once.
    """

    name: str
    policy: PolicySettings
    tables: list[str]
    replays: bool = False


@dataclass(frozen=True)
class Assignment:
    """All that an actor needs to know of a run.

    Attributes:
        sides: The learners that play. The first leads the run, which ends when that one has.
        steps_per_actor: About how many steps each actor will take in the whole run.
        agents: The section [agents]. If it is empty, the first side plays every agent.
        self_play: The section [self_play], if there is one.
        saved_opponents: The players that are files, which the first side's learner publishes.
    """

    env: EnvSettings
    actor: ActorSettings
    sides: list[Side]
    seed: int
    steps_per_actor: int = 0
    agents: dict[str, str] = field(default_factory=dict)
    self_play: SelfPlaySettings | None = None
    saved_opponents: list[str] = field(default_factory=list)

    @property
    def fingerprint(self) -> str:
        """A hash of the settings that may not change. It names a new run."""
        env = self.env.to_section()
        del env["log_info"]
        sides = [[side.policy.to_section(), side.tables] for side in self.sides]
        text = json.dumps([env, sides, [*self.agents.items()], self.seed], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def overridden(self, lanes: int | None, actor: Mapping[str, Any]) -> Self:
        """Returns a copy with one actor's own number of lanes, and its own keys of [actor]."""
        return replace(
            self,
            env=self.env.model_copy(update={"lanes": lanes or self.env.lanes}),
            actor=ActorSettings.parse(self.actor.to_section() | dict(actor), "actor"),
        )

    def to_json(self) -> bytes:
        """Returns the text that a learner publishes as the run's settings."""
        data = {
            "format": FORMAT_VERSION,
            "env": self.env.to_section(),
            "actor": self.actor.to_section(),
            "sides": [
                [name, policy.to_section(), tables, replays]
                for name, policy, tables, replays in self.sides
            ],
            "seed": self.seed,
            "steps_per_actor": self.steps_per_actor,
            "agents": self.agents,
            "self_play": self.self_play and self.self_play.to_section(),
            "saved_opponents": self.saved_opponents,
        }
        return json.dumps(data).encode()

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        """Undoes `to_json`.

        Raises:
            ConfigError: The text has another format, or settings that this process cannot read.
        """
        data = json.loads(text)
        if data.get("format") != FORMAT_VERSION:
            raise ConfigError(
                "the run's settings come from another version of Millpond: "
                "give this actor the version that the learner has"
            )
        return cls(
            env=EnvSettings.parse(data["env"], "env"),
            actor=ActorSettings.parse(data["actor"], "actor"),
            sides=[
                Side(name, POLICIES.parse(policy, "policy"), tables, replays)
                for name, policy, tables, replays in data["sides"]
            ],
            seed=data["seed"],
            steps_per_actor=data["steps_per_actor"],
            agents=data["agents"],
            self_play=data["self_play"] and SelfPlaySettings.parse(data["self_play"], "self_play"),
            saved_opponents=data["saved_opponents"],
        )
