"""How a user's code reaches a run's processes."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from millpond_core.errors import ConfigError
from millpond_core.system.plugins import load_plugins

if TYPE_CHECKING:
    from millpond.config.config import Config


class Carried(NamedTuple):
    """Something that the program which called `train` has registered, pickled for its services.

    It goes only from that program to the processes that it starts, and never into a file.

    Attributes:
        kind: What it is, as `registering.registered` names the kinds.
        name: The name that the config knows it by.
        pickled: Its class or function.
    """

    kind: str
    name: str
    pickled: bytes


@dataclass(frozen=True)
class UserCode:
    """The plugins and the simulator's shared library that a command was given."""

    plugins: Sequence[str | Path] = ()
    library: str | Path | None = None
    carried: Sequence[Carried] = ()

    def load(self) -> str | None:
        """Registers it all in this process. Returns the id of the library's environment."""
        load_plugins(self.plugins)
        for kind, name, pickled in self.carried:
            from millpond.registering import adopt, registered

            # What a plugin has just registered is the original, and needs no copy.
            if not (self.plugins and registered(kind, name)):
                adopt(kind, name, pickle.loads(pickled))
        if self.library is None:
            return None
        from millpond_actor.environments import register_library

        return register_library(self.library)


def pickle_for_services(
    config: "Config", has_plugins: bool, in_process: bool = False
) -> Iterator[Carried]:
    """Yields the user's classes and functions that the config names, and other processes need.

    Raises:
        ConfigError: One cannot be pickled, and there is no plugin that could register it instead.
    """
    import cloudpickle

    from millpond.registering import registered

    for kind, name in dict.fromkeys(config.registered_names()):
        if (target := registered(kind, name)) is None or (in_process and kind != "tracker"):
            continue
        try:
            yield Carried(kind, name, cloudpickle.dumps(target))
        except Exception as error:
            if not has_plugins:
                raise ConfigError(
                    f'the {kind} "{name}" cannot be sent to the run\'s processes ({error}): move '
                    'it to a file of its own, and give train() plugins=["that_file.py"]'
                ) from None
