"""Choosing a run's folder, and going back to one."""

import itertools
import json
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from millpond.config.config import Config
from millpond.config.sources import Source
from millpond.launch.progress import newest_line
from millpond.launch.resuming import FREE_KEYS, LOGGED_KEYS, saved_config
from millpond_core.data.tree import KeyPath, dotted
from millpond_core.errors import ConfigError
from millpond_core.system.files import append_line, locked, write_atomically
from millpond_core.system.run_folder import (
    CHANGES,
    CONFIG,
    LEDGER,
    METRICS,
    POLICY,
    SERVER_STATUS,
    SNAPSHOTS,
    has_checkpoint,
    policy_file,
)

log = logging.getLogger("millpond")


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {path}: {error.strerror}") from None
    return path


@contextmanager
def open_run_folder(
    role: str, out: str | Path | None, source: Source, config: Config
) -> Iterator[Path]:
    """Yields a run's folder with the config written into it, locked against others of this role.

    The folder is `out`, or by default a new one under runs/ that is named after `source`.

    Raises:
        ConfigError: `out` holds another run, is in use, or cannot be written to.
    """
    if config.run.start_from and not (out and has_checkpoint(Path(out))):
        policy_file(config.run.start_from)  # This refuses a wrong path before a folder is made.
    folder = _new_folder(source) if out is None else Path(out)
    with locked(folder, role):
        changes = []
        if has_checkpoint(folder):
            changes = _allowed_changes(folder, config)
        elif any((folder / name).exists() for name in (METRICS, POLICY)):
            raise ConfigError(f"{out} holds the results of another run: choose another --out")
        text = config.to_toml().encode()
        path = folder / CONFIG
        try:
            if not (path.exists() and path.read_bytes() == text):
                write_atomically(path, text)
            _log_changes(folder, changes)
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None
        yield folder


@contextmanager
def cleaning_up_a_failed_start(folder: Path) -> Iterator[None]:
    """Removes the server's files if a new run fails before it has a policy or a step.

    Otherwise its empty snapshot would refuse the config that puts the fault right.
    """
    is_new = not (folder / SNAPSHOTS).exists()
    try:
        yield
    except Exception:
        with suppress(OSError, ValueError):
            tables = json.loads((folder / SERVER_STATUS).read_bytes())["tables"].values()
            has_steps = any(table["inserted_steps"] for table in tables)
            if is_new and not (has_steps or has_checkpoint(folder)):
                shutil.rmtree(folder / SNAPSHOTS)
                (folder / LEDGER).unlink()
        raise


def _new_folder(source: Source) -> Path:
    name = Path(source).stem if isinstance(source, str | Path) else "run"
    stem = make_folder(Path("runs")) / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = stem if attempt == 1 else Path(f"{stem}-{attempt}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


def _allowed_changes(folder: Path, config: Config) -> list[str]:
    """Describes the changes that are to be logged, and refuses those that make another run."""
    before = _by_key(saved_config(folder))
    now = _by_key(config)
    changes = {
        key: f"{dotted(key)} was {before.get(key, 'not set')} and is now {now.get(key, 'not set')}"
        for key in before | now
        if not (_is_same(before.get(key), now.get(key)) or FREE_KEYS.fullmatch(dotted(key)))
    }
    tunable = {
        ("learners", name, key) for name, each in config.learners.items() for key in each.may_change
    }
    for name, table in config.tables.items():
        tunable |= {("tables", name, key) for key in table.may_change}
    refused = [
        text
        for key, text in changes.items()
        if not (key in tunable or LOGGED_KEYS.fullmatch(dotted(key)))
    ]
    if refused:
        raise ConfigError(
            f"{folder} holds another run ({'; '.join(refused[:5])}): "
            "choose another --out (MILLPOND_RUN under Compose), or give the config that it had. "
            f"A new run can start from its policy, with --from {folder}"
        )
    return [*changes.values()]


def _by_key(config: Config) -> dict[KeyPath, Any]:
    """Returns each value of a config, and each keyword apart, since their order means nothing."""
    values: dict[KeyPath, Any] = {}

    def add(path: KeyPath, value: Any, depth: int) -> None:
        if depth and isinstance(value, dict):
            for key, each in value.items():
                add((*path, key), each, depth - 1)
        else:
            values[path] = value

    sections = config.to_sections()
    for number, wrapper in enumerate(sections["env"].pop("wrappers")):
        add(("env", "wrappers", str(number)), wrapper, depth=1)
    for name, section in sections.items():
        # A learner's key is one value, even if it is a schedule. A scorer's keys are apart.
        # The order of the patterns of [agents] counts.
        add((name,), section, depth={"tables": 3, "agents": 0}.get(name, 2))
    return values


def _is_same(one: Any, other: Any) -> bool:
    """Compares plain values. A mapping's order counts, since it may be that of observations."""
    return bool(one == other) and _keys_in_order(one) == _keys_in_order(other)


def _keys_in_order(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [[key, _keys_in_order(each)] for key, each in value.items()]
    return [*map(_keys_in_order, value)] if isinstance(value, list) else []


def _log_changes(folder: Path, changes: list[str]) -> None:
    steps = (newest_line(folder / METRICS) or {}).get("env_steps", 0) if changes else 0
    for change in changes:
        log.warning("after %s steps, %s", f"{steps:,}", change)
        append_line(folder / CHANGES, f"after {steps:,} steps, {change}")
