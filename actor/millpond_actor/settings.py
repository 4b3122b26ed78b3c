"""The actor's sections of a config, and the form in which a learner hands them on."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

from pydantic import Field, field_validator

from millpond_core.errors import ConfigError
from millpond_core.policies.settings import POLICIES, PolicySettings
from millpond_core.settings import DEVICE_PATTERN, Settings

FORMAT_VERSION = 1
Runner: TypeAlias = Literal["auto", "sequential", "threads", "processes"]


class EnvSettings(Settings):
    id: str
    backend: Literal["gymnasium", "envpool"] = "gymnasium"
    lanes: int = Field(64, ge=1)
    kwargs: dict[str, Any] = Field(default_factory=dict)
    options: dict[str, Any] = Field(default_factory=dict)
    record_info: tuple[str, ...] = ()

    @field_validator("id")
    @classmethod
    def _names_no_module(cls, id: str) -> str:
        # Gymnasium would import what stands before the colon, and ids arrive over the network.
        if ":" in id:
            raise ValueError("an id may not name a module; give the module to --plugin instead")
        return id


class ActorSettings(Settings):
    chunk_length: int = Field(32, ge=1)
    device: str = Field("cpu", pattern=DEVICE_PATTERN)
    runner: Runner = "auto"
    workers: int = Field(1, ge=1)
    hang_seconds: float | None = Field(300.0, gt=0)
    max_failures: int = Field(5, ge=1)


@dataclass(frozen=True)
class Assignment:
    """All that an actor needs to know of a run."""

    env: EnvSettings
    actor: ActorSettings
    policy: PolicySettings
    tables: list[str]
    seed: int

    @property
    def fingerprint(self) -> str:
        """Of what may not change when a run is resumed. Defaults are left out, so that a later
        version with more keys gives the same.
        """
        parts = [
            each.model_dump(mode="json", exclude_defaults=True) for each in (self.env, self.policy)
        ]
        text = json.dumps([*parts, self.tables, self.seed], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def changed(self, lanes: int | None, actor: Mapping[str, Any]) -> Self:
        """As one actor's flags have it."""
        return replace(
            self,
            env=self.env.model_copy(update={"lanes": lanes or self.env.lanes}),
            actor=ActorSettings.parse(self.actor.to_section() | dict(actor), "actor"),
        )

    def to_json(self) -> bytes:
        sections = {name: getattr(self, name).to_section() for name in ("env", "actor", "policy")}
        rest = {"format": FORMAT_VERSION, "tables": self.tables, "seed": self.seed}
        return json.dumps(sections | rest, sort_keys=True).encode()

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        data = json.loads(text)
        if data.get("format") != FORMAT_VERSION:
            raise ConfigError("the run's settings come from another version of Millpond")
        return cls(
            EnvSettings.parse(data["env"], "env"),
            ActorSettings.parse(data["actor"], "actor"),
            POLICIES.parse(data["policy"], "policy"),
            data["tables"],
            data["seed"],
        )
