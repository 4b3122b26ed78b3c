"""The kinds of table that a config can name. A new kind is one folder, and one line here."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from millpond_core.errors import ConfigError, suggest
from millpond_core.system.plugins import Registry
from millpond_replay.tables.paths.settings import PathSettings
from millpond_replay.tables.settings import TableSettings
from millpond_replay.tables.windows.settings import WindowSettings

if TYPE_CHECKING:
    from millpond_replay.tables.table import Table

_DEFAULT_KIND = "path"

KINDS: Registry[TableSettings] = Registry("kind of table", key="kind", default=_DEFAULT_KIND)
KINDS.register("path", "millpond_replay.tables.paths.store:PathStore", PathSettings)
KINDS.register("window", "millpond_replay.tables.windows.store:WindowStore", WindowSettings)


def parse_table(values: Mapping[str, Any], section: str) -> TableSettings:
    """Reads a [tables.NAME] section with the settings of the kind that it names."""
    kind = str(values.get("kind", _DEFAULT_KIND)).lower()
    if kind not in KINDS.names:
        known = suggest(kind, KINDS.names)
        raise ConfigError(f'{section}.kind: unknown kind of table "{kind}"{known}')
    return KINDS.parse(values, section)


def make_table(name: str, settings: TableSettings) -> "Table":
    """Makes an empty table, to be given to a `Server`."""
    from millpond_replay.tables.table import Table  # It imports torch, and parsing must not.

    return Table(KINDS.load(settings.kind)(name, settings))
