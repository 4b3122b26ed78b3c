"""What the services of a run tell each other of it, and the file environment.json."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from millpond_core.errors import ConfigError
from millpond_core.system.files import write_atomically
from millpond_core.system.run_folder import ENVIRONMENT, FORMAT_VERSION

RECENT_EPISODES = 100
"""A run's mean return is that of this many of its latest episodes."""


class Total(NamedTuple):
    """Numbers that an environment has logged under one name, added up on their way to a mean."""

    sum: float
    samples: int


class Environment(BaseModel):
    """Which environment a run trains on, and how its first actor steps it.

    All actors of a run have the same `id`, `version` and `config_hash`. The rest may differ.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str = ""
    version: str = ""
    config_hash: int = Field(0, ge=0, lt=2**64)
    runner: str = ""
    lanes: int = Field(0, ge=0, lt=2**32)
    workers: int = Field(0, ge=0, lt=2**32)


@dataclass(frozen=True)
class RunInfo:
    """What is known of a run. A part that is not known yet is empty.

    Attributes:
        settings: What the learner has for the actors. The server does not read it.
        fingerprint: A hash of the settings that may not change. It names the run across restarts.
        spaces: The observation and action spaces, from the first actor, as JSON.
        environment: The environment, from the first actor or from a learner that resumes.
        finished: Whether the run is over.
    """

    settings: bytes = b""
    fingerprint: str = ""
    spaces: bytes = b""
    environment: Environment | None = None
    finished: bool = False


def write_environment(folder: Path, environment: Environment) -> None:
    """Writes environment.json into a run's folder."""
    # The hash is written as text, because many readers of JSON round a number of 64 bits.
    described = environment.model_dump() | {"config_hash": str(environment.config_hash)}
    text = json.dumps({"format": FORMAT_VERSION, **described}, indent=2) + "\n"
    write_atomically(folder / ENVIRONMENT, text.encode())


def read_environment(folder: Path) -> Environment | None:
    """Reads environment.json from a run's folder, or returns None if there is none."""
    path = folder / ENVIRONMENT
    if not path.exists():
        return None
    try:
        described = json.loads(path.read_bytes())
        if described.pop("format") != FORMAT_VERSION:
            raise ConfigError(f"{path} has a format that needs a newer Millpond")
        return Environment(**described | {"config_hash": int(described["config_hash"])})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"cannot read {path} ({error!r}): delete it, and training writes it again"
        ) from None
