"""Users' code comes in by name: a plugin registers it, and only the name travels."""

import hashlib
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from millpond_core.errors import ConfigError, suggest
from millpond_core.system.settings import Settings

PLUGIN_HINT = "If it is your own, give this command the --plugin that registers it."

S = TypeVar("S", bound=Settings)


def check_may_replace(noun: str, name: str, earlier: Any, target: Any) -> None:
    """Refuses a second class or function of one name, unless it is a new version of the first.

    A notebook's cell that is run again makes one, as does a module that is reloaded.
    """
    if earlier is None or earlier == target:
        return
    (module, old), (same_module, new) = (
        [getattr(each, part, None) for part in ("__module__", "__qualname__")]
        for each in (earlier, target)
    )
    is_interactive = not hasattr(sys.modules.get(str(module)), "__file__")
    if not (old and module == same_module and (old == new or is_interactive)):
        raise ConfigError(f'{noun} "{name}" is registered already: choose another name')


class Named(dict[str, Callable[..., Any]]):
    """Users' classes or functions by name, for a kind that has no settings model of its own."""

    def __init__(self, noun: str) -> None:
        super().__init__()
        self._noun = noun

    def register(self, name: str, target: Callable[..., Any]) -> None:
        check_may_replace(self._noun, name, self.get(name), target)
        self[name] = target


@dataclass(frozen=True)
class _Entry(Generic[S]):
    target: Any
    settings: type[S]


class Registry(Generic[S]):
    """Classes by name, each with its settings model.

    Args:
        noun: What messages call such a class, such as "policy".
        key: The config key that holds a class's name.
        default: The name that counts when a section lacks that key.
    """

    def __init__(self, noun: str, key: str, default: str) -> None:
        self._noun = noun
        self._key = key
        self.default = default
        self._entries: dict[str, _Entry[S]] = {}

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def register(self, name: str, target: type | str, settings: type[S]) -> None:
        """Gives a class a name.

        `target` may be "module:attribute", so that a config is checked without importing torch.
        """
        if name in self._entries:
            check_may_replace(self._noun, name, self._entries[name].target, target)
        self._entries[name] = _Entry(target, settings)

    def registered(self, name: str) -> type | None:
        """Returns a user's class of that name, or None. Ours are registered as strings."""
        entry = self._entries.get(name)
        return None if entry is None or isinstance(entry.target, str) else entry.target

    def parse(self, values: Any, section: str) -> S:
        """Reads a config section with the settings model of the class that it names."""
        if not isinstance(values, Mapping):
            raise ConfigError(f"{section} must be a section of keys, not {values!r}")
        name = str(values.get(self._key, self.default))
        if name not in self._entries and name.lower() in self._entries:
            name = name.lower()
        settings = self._entry(name).settings
        for key in (key for key in values if key not in settings.model_fields):
            owners = [n for n, each in self._entries.items() if key in each.settings.model_fields]
            if owners:
                owner = self.default if self.default in owners else owners[0]
                raise ConfigError(
                    f'unknown config key "{section}.{key}": {self._noun} "{owner}" has it, but '
                    f'"{name}" does not. Take it out of the config. If that is a preset, edit the '
                    "copy that `millpond presets NAME` prints"
                )
        return settings.parse({**values, self._key: name}, section)

    def settings_of(self, name: str) -> type[S]:
        """Returns the settings model of the class of that name."""
        return self._entry(name).settings

    def load(self, name: str) -> Any:
        """Returns the class of that name, and imports it if need be."""
        target = self._entry(name).target
        return pkgutil.resolve_name(target) if isinstance(target, str) else target

    def _entry(self, name: str) -> _Entry[S]:
        if name not in self._entries:
            known = suggest(name, self._entries)
            raise ConfigError(f'unknown {self._noun} "{name}"{known} {PLUGIN_HINT}')
        return self._entries[name]


loaded: list[str] = []
"""The plugins that this process has loaded. Its worker processes load them too."""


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
    # Through __dict__, because reading an attribute would make a lazy module import itself.
    imported = [getattr(each, "__dict__", {}).get("__file__") for each in [*sys.modules.values()]]
    alike = [Path(file) for file in imported if isinstance(file, str) and file.endswith(".py")]
    if any(each.resolve() == path for each in alike if each.is_symlink() or each.name == path.name):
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
    # The folder goes last on the path, so that a user's queue.py shadows nothing of ours.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
