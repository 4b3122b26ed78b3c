"""A server's feeds, sorted by the two kinds of table."""

from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from millpond_core.errors import ConfigError, suggest
from millpond_replay.flow.draw_feed import DrawFeed
from millpond_replay.flow.feed import Feed
from millpond_replay.flow.queue_feed import QueueFeed
from millpond_replay.flow.sessions import Clock
from millpond_replay.settings import ServerSettings
from millpond_replay.tables.draw_store import DrawStore
from millpond_replay.tables.queue_store import QueueStore
from millpond_replay.tables.store import Store


class Feeds(dict[str, Feed]):
    """The feeds by their tables' names. An unknown name raises `ConfigError`.

    Attributes:
        queues: Those of the tables that serve each step once.
        draws: Those of the tables that draw with replacement.
    """

    def __init__(self, stores: Sequence[Store], settings: ServerSettings, clock: Clock) -> None:
        self.queues: dict[str, QueueFeed] = {}
        self.draws: dict[str, DrawFeed] = {}
        for store in stores:
            if isinstance(store, QueueStore):
                self[store.name] = self.queues[store.name] = QueueFeed(store, settings, clock)
            elif isinstance(store, DrawStore):
                self[store.name] = self.draws[store.name] = DrawFeed(store, settings, clock)
            else:
                raise ConfigError(f"{type(store).__name__} must subclass QueueStore or DrawStore")

    def __missing__(self, name: str) -> Feed:
        raise ConfigError(f'this server has no table "{name}"{suggest(name, self)}')

    def queue_stores(self, names: Iterable[str]) -> list[QueueStore]:
        """Returns those of the named tables that serve each step once."""
        return [self.queues[name].store for name in names if name in self.queues]

    def draw_stores(self, names: Iterable[str]) -> list[DrawStore]:
        """Returns those of the named tables that draw with replacement."""
        return [self.draws[name].store for name in names if name in self.draws]

    def draw_store(self, name: str, refuse: Callable[[str], NoReturn]) -> DrawStore:
        """Returns the named table. If that is a queue, `refuse` is called with its name."""
        if self[name] is not self.draws.get(name):
            refuse(name)
        return self.draws[name].store
