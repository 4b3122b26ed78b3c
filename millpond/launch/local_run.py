"""What `train` hands to either way of running a run's services on this machine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from millpond.config.config import Config
from millpond.launch.services import ConfigSource, ServerLink
from millpond.launch.user_code import UserCode
from millpond_core.system.access import ServerAccess
from millpond_core.system.run_folder import CONFIG

POLL_SECONDS = 0.1
"""This is how often `train` gets to refresh its display and to call its callback."""


@dataclass(frozen=True)
class LocalRun:
    """A run whose config has been checked, and whose folder has been made.

    Attributes:
        settings: The run's config.
        folder: The run's folder, which has that config too.
        code: The user's own code.
        link: How the other services reach the server, which listens at this link's address.
        access: Whom the server lets in.
        metrics_addresses: Each service takes the next of these to serve its metrics on.
        threads: How many threads torch may use in a learner that does not set its own number.
        on_activity: Is given a service's name, and what that service is doing or waiting for.
    """

    settings: Config
    folder: Path
    code: UserCode
    link: ServerLink
    access: ServerAccess
    metrics_addresses: Iterator[str | None]
    threads: int
    on_activity: Callable[[str, str], None]

    @property
    def config_source(self) -> ConfigSource:
        """The file from which the services read the config."""
        return ConfigSource(str((self.folder / CONFIG).resolve()))
