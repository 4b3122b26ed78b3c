"""Users' code comes in by name: a plugin registers it, and only the name travels."""

import hashlib
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from millpond_core.errors import ConfigError, suggest
from millpond_core.settings import Settings

PLUGIN_HINT = "If it is your own, give this command the --plugin that registers it."

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class _Entry(Generic[S]):
    target: Any
    settings: type[S]


class Registry(Generic[S]):
    """Classes by name, each with its settings model; `key` is the setting that holds the name.

    A class may be given as "module:attribute", so that a config is checked without importing torch.
    """

    def __init__(self, noun: str, key: str, default: str) -> None:
        self._noun, self._key, self._default = noun, key, default
        self._entries: dict[str, _Entry[S]] = {}

    def register(self, name: str, target: type | str, settings: type[S]) -> None:
        if name in self._entries and self._entries[name].target != target:
            raise ConfigError(f'{self._noun} "{name}" is registered already')
        self._entries[name] = _Entry(target, settings)

    def parse(self, values: Any, section: str) -> S:
        """A config section, read by the settings model of the class that it names."""
        if not isinstance(values, Mapping):
            raise ConfigError(f"{section} must be a section of keys, not {values!r}")
        name = str(values.get(self._key, self._default))
        if name not in self._entries and name.lower() in self._entries:
            name = name.lower()
        return self._entry(name).settings.parse({**values, self._key: name}, section)

    def load(self, name: str) -> Any:
        target = self._entry(name).target
        return pkgutil.resolve_name(target) if isinstance(target, str) else target

    def _entry(self, name: str) -> _Entry[S]:
        if name not in self._entries:
            known = suggest(name, self._entries)
            raise ConfigError(f'unknown {self._noun} "{name}"{known} {PLUGIN_HINT}')
        return self._entries[name]


loaded: list[str] = []
"""The plugins of this process, for those that it starts."""


def load_plugins(plugins: Iterable[str | Path]) -> None:
    """Imports each module or file, once. Errors inside one keep their traceback."""
    for plugin in map(str, plugins):
        if plugin.endswith(".py") or "/" in plugin:
            plugin = str(Path(plugin).resolve())
            _load_file(Path(plugin))
        else:
            _load_module(plugin)
        if plugin not in loaded:
            loaded.append(plugin)


def _load_module(name: str) -> None:
    _make_importable(Path.cwd())
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f'--plugin "{name}" is neither a module nor a .py file') from None


def _load_file(path: Path) -> None:
    if not path.is_file():
        raise ConfigError(f'--plugin "{path}" is not a file')
    if any(
        getattr(m, "__dict__", {}).get("__file__") == str(path) for m in [*sys.modules.values()]
    ):
        return
    name = path.stem
    if name in sys.modules:
        name += "_" + hashlib.sha256(bytes(path)).hexdigest()[:8]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ConfigError(f'--plugin "{path}" is not a Python file')
    _make_importable(path.parent)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _make_importable(folder: Path) -> None:
    # Last on the path, so that a user's queue.py or actor.py shadows nothing of ours.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
