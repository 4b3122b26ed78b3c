"""Where a config comes from: a preset, a file or a mapping, and then overrides."""

import copy
import os
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

from millpond_core.errors import ConfigError, suggest
from millpond_core.system.run_folder import CONFIG

Source: TypeAlias = str | Path | Mapping[str, Any]
Sections: TypeAlias = dict[str, Any]

SHORTCUTS = {
    "env": "env.id",
    "actors": "run.actors",
    "ranks": "run.ranks",
    "steps": "run.steps",
    "until_return": "run.until_return",
    "seed": "run.seed",
    "start_from": "run.start_from",
}
"""The config keys that have a flag, and an argument of `train`, of their own."""

# These stand in for a group of sections that a config leaves out.
_DEFAULTS = {"tables": {"paths": {"max_lag": 1}}, "learners": {"main": {}}}
_NAMING_KEYS = {"tables": "kind", "learners": "algorithm"}
_DEEPEST_KEY = 100


def presets() -> dict[str, str]:
    """Returns the text of each preset, by name."""
    files = (resources.files("millpond") / "presets").iterdir()
    return dict(sorted((Path(f.name).stem, f.read_text("utf-8")) for f in files if f.is_file()))


def is_preset(source: Source) -> bool:
    """Tells whether a source is the name of a preset. A file of that name comes first."""
    # Path.is_file would raise in a folder that cannot be read.
    return isinstance(source, str) and source in presets() and not os.path.isfile(source)  # noqa: PTH113


def read_saved(folder: Path) -> Sections:
    """Returns the sections of a run's own config, which keep the meaning that they had for it."""
    return read(_migrated(_read_toml(folder / CONFIG), is_of_a_run=True))


def read(source: Source, overrides: Mapping[str, Any] | None = None) -> Sections:
    """Returns a config's sections, not yet checked, with the dotted keys of `overrides` set."""
    try:
        sections = dict(source) if isinstance(source, Mapping) else _read_toml(source)
        sections = _migrated(copy.deepcopy(sections), is_of_a_run=False)
    except RecursionError:
        raise ConfigError("this config is nested too deeply to be read: flatten it") from None
    for group, default in _DEFAULTS.items():
        sections.setdefault(group, copy.deepcopy(default))
    overrides = overrides or {}
    for key, value in overrides.items():
        *parents, last = key.split(".")
        if not (parents and last):
            raise ConfigError(f'"{key}" is not of the form section.key, as run.steps is')
        if len(parents) > _DEEPEST_KEY:
            raise ConfigError(f'"{key[:40]}..." is nested more than {_DEEPEST_KEY} deep')
        section = sections
        for depth, name in enumerate(parents):
            # A slip in a table's name must not quietly make a second table.
            naming = _NAMING_KEYS.get(parents[0]) if depth == 1 else None
            if naming and name not in section and f"{parents[0]}.{name}.{naming}" not in overrides:
                known = suggest(name, section)
                raise ConfigError(f'there is no section "{parents[0]}.{name}"{known}')
            section = section.setdefault(name, {})
            if not isinstance(section, dict):
                raise ConfigError(f'cannot set "{key}": "{name}" is not a section')
        section[last] = value
    return sections


def written_by_user(source: Source) -> Sections:
    """Returns a source's sections as they stand, or none for a preset or a run's config.toml."""
    sections = dict(source) if isinstance(source, Mapping) else _read_toml(source)
    return {} if is_preset(source) or "format" in sections else sections


def value_of(sections: Sections, overrides: Mapping[str, Any], key: str) -> Any:
    """Returns what a dotted key is set to, or None. The sections have not been checked."""
    value: Any = sections
    for name in key.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return overrides.get(key, value)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Reads texts of the form section.key=value. A value that is not TOML is taken as a string."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise ConfigError(f'--set takes section.key=value, not "{assignment}"')
        try:
            overrides[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key.strip()] = {"true": True, "false": False}.get(text.lower(), text.strip())
        except RecursionError:
            raise ConfigError(f"the value of {key} is nested too deeply: flatten it") from None
    return overrides


def _migrated(sections: Sections, is_of_a_run: bool) -> Sections:
    # It imports NumPy, which a service must not do before it has set up its threads.
    from millpond_core.migrations import migrate_config

    return migrate_config(sections, is_of_a_run)


def _read_toml(source: str | Path) -> Sections:
    path = Path(source)
    known = presets()
    try:
        if is_preset(source):
            return tomllib.loads(known[str(source)])
        return tomllib.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        hint = suggest(str(source), known)
        raise ConfigError(f'"{source}" is neither a file nor a preset{hint}') from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path} is not UTF-8 (at line {line}); save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
