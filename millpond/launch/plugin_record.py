"""plugins.json: the plugins that a run had, which are only ever named in a reminder."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from millpond.launch.user_code import UserCode
from millpond_core.errors import MillpondError, escaped
from millpond_core.system.files import write_atomically
from millpond_core.system.run_folder import FORMAT_VERSION, PLUGINS


def record_plugins(folder: Path, code: UserCode) -> None:
    """Adds the user's code to plugins.json."""
    known = _recorded(folder)
    now = {
        "plugins": [str(each) for each in code.plugins],
        "libraries": [str(code.library)] if code.library else [],
    }
    merged = {key: list(dict.fromkeys([*known[key], *now[key]])) for key in now}
    if merged != known:
        text = json.dumps({"format": FORMAT_VERSION, **merged}, indent=2) + "\n"
        with suppress(OSError):
            write_atomically(folder / PLUGINS, text.encode())


@contextmanager
def reminding_of_plugins(folder: Path, code: UserCode) -> Iterator[None]:
    """Adds to an error which of a run's plugins the command was not given. It imports none."""
    try:
        yield
    except MillpondError as error:
        if reminder := missing_plugins(folder, code):
            error.add_note(f"note: {reminder}")
        raise


def missing_plugins(folder: Path, code: UserCode) -> str | None:
    """Says which of a run's plugins a command was not given, if any."""
    given = {Path(each).stem for each in (*code.plugins, code.library or "")}
    known = _recorded(folder)
    flags = [
        f"{flag} {shlex.quote(each)}"
        for flag, key in (("--plugin", "plugins"), ("--library", "libraries"))
        for each in known[key]
        if Path(each).stem not in given
    ]
    reminder = f"this run was trained with {' '.join(flags)}, which this command was not given"
    return escaped(reminder) if flags else None


def _recorded(folder: Path) -> dict[str, list[str]]:
    keys = ("plugins", "libraries")
    try:
        saved: Any = json.loads((folder / PLUGINS).read_bytes())
        return {key: [str(each) for each in saved[key]] for key in keys}
    except (OSError, ValueError, LookupError, TypeError):
        return {key: [] for key in keys}
