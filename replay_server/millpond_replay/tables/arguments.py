"""Reads the arguments that the constructors and methods of all tables share."""

from collections.abc import Sequence

from millpond_core.data.spec import Spec
from millpond_core.data.tree import Tree
from millpond_core.errors import ConfigError, check_name


def section_of(name: str) -> str:
    """Checks a table's name, and returns that of its section in a config."""
    if not (isinstance(name, str) and name):
        raise ConfigError(f"a table's name must be a string that is not empty, not {name!r}")
    check_name("table", name)
    return f"tables.{name}"


def declared_spec(
    name: str, fields: Tree | None, state: Tree | None, needs: Sequence[str] = ()
) -> Spec | None:
    """Returns the spec that a user declared, if any. `needs` are fields that it must have."""
    if fields is None:
        if state is not None:
            raise ConfigError(f'table "{name}" has a state_spec, and so needs a spec too')
        return None
    spec = Spec.declare(fields, state)
    for field in (*needs, "terminated", "truncated"):
        if field not in spec:
            raise ConfigError(f'the spec of table "{name}" lacks the field "{field}"')
    return spec


def as_list(names: str | Sequence[str] | None) -> Sequence[str] | None:
    """Lets one name stand for a list of one."""
    return [names] if isinstance(names, str) else names
