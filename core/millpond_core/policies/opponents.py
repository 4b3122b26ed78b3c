"""Who plays a game's agents: the keys that say so, and the names that opponents go by."""

import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path

from pydantic import Field

from millpond_core.errors import ConfigError, suggest
from millpond_core.system.plugins import PLUGIN_HINT, Named
from millpond_core.system.run_folder import OPPONENTS, policy_file
from millpond_core.system.settings import Settings

RANDOM = "random"
SCRIPTS = Named("opponent")
"""The opponents that users have registered."""

# A learner publishes the files of its opponents as one set of weights, under keys that start so.
OF_THE_POOL = "pool/"
SAVED = "saved/"


class SelfPlaySettings(Settings):
    """The [self_play] section."""

    past: float = Field(0.5, ge=0, le=1)
    every_steps: int = Field(50_000, ge=1)
    pool: int = Field(16, ge=1)
    opponents: tuple[str, ...] = ()


def published_as(learner: str) -> str:
    """Returns the name under which a learner publishes the files of opponents."""
    return f"{learner}/opponents"


def saved_among(players: Iterable[str], learners: Collection[str]) -> list[str]:
    """Returns those of the players that must be a run's folder or a policy's file."""
    known = {RANDOM, *learners, *SCRIPTS}
    return [name for name in dict.fromkeys(players) if name not in known]


def copy_in(folder: Path, name: str) -> Path:
    """Returns where a run keeps its copy of a saved opponent."""
    return folder / OPPONENTS / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.safetensors"


def file_of(name: str, folder: Path | None, learners: Collection[str]) -> Path:
    """Returns the file of a saved opponent: the copy in a run's folder, or else the original.

    Raises:
        ConfigError: There is neither.
    """
    if folder and (copy := copy_in(folder, name)).is_file():
        return copy
    if not Path(name).exists():
        raise ConfigError(
            f"the player \"{name}\" is no learner, script, run's folder or policy's file"
            f"{suggest(name, [RANDOM, *learners, *SCRIPTS])} {PLUGIN_HINT}"
        )
    return policy_file(name)
