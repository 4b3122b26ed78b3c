"""Writes a config as TOML."""

from typing import Any

import tomlkit

from millpond.config.sources import Sections

_GROUPS = ("tables", "learners")


def as_toml(sections: Sections) -> str:
    """Returns a text from which `sources.read` gets each mapping's keys in their order."""
    return tomlkit.dumps(
        {name: _headed(each, 2 if name in _GROUPS else 1) for name, each in sections.items()}
    )


def _headed(section: Any, levels: int) -> Any:
    """Gives this many levels of mappings a heading, and keeps all below on their keys' lines."""
    if levels and isinstance(section, dict):
        return {key: _headed(each, levels - 1) for key, each in section.items()}
    return _inline(section)


def _inline(value: Any) -> Any:
    # A mapping with a heading of its own would have to move behind its parent's other keys.
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _inline(each) for key, each in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    return value
