"""Choosing a run's folder, and going back to one."""

import itertools
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from millpond.config import sources
from millpond.config.config import Config
from millpond.config.sources import Source
from millpond.launch.progress import newest_line
from millpond_core.data.tree import dotted, flatten
from millpond_core.errors import ConfigError
from millpond_core.system.files import append_line, locked, write_atomically
from millpond_core.system.run_folder import (
    CHANGES,
    CONFIG,
    METRICS,
    POLICY,
    has_checkpoint,
    policy_file,
)

# These keys may change when a run is resumed. They set its length, its hardware and its limits.
_FREE_KEYS = re.compile(
    r"run\.(steps|until_return|actors|ranks)|actor\.(?!chunk_length).*|server\..*"
    r"|(tables|learners)\.[^.]+\."
    r"(device|compress|threads|compile|prefetch|checkpoint_seconds|lease_seconds)"
)
# These may change too, as may each learner's `may_change`. Such a change is logged.
_LOGGED_KEYS = re.compile(r"evaluation\..*|env\.log_info")

log = logging.getLogger("millpond")


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {path}: {error.strerror}") from None
    return path


def as_resumed(config: Config, out: str | Path | None) -> Config:
    """Returns the config with the `compat_version` and `start_from` of any run that `out` holds."""
    if out is None or not has_checkpoint(Path(out)):
        return config
    saved = _saved_config(Path(out))
    if config.run.start_from not in (None, saved.run.start_from):
        raise ConfigError(
            f"{out} holds a run already, which would go on from its own weights and not from "
            f"{config.run.start_from}: choose another --out, or leave --from out"
        )
    config = replace(config, run=config.run.model_copy(update={"start_from": saved.run.start_from}))
    if "compat_version" in config.policy.model_fields_set:
        return config
    return _with_compat_version(config, saved.policy.compat_version)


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


def _saved_config(folder: Path) -> Config:
    """Returns a run's config. Keys that have been added since it was saved get their defaults."""
    try:
        sections = sources.read(folder / CONFIG)
        saved = Config.parse(sections)
    except ConfigError as error:
        raise ConfigError(
            f"cannot resume the run in {folder}, because its {CONFIG} cannot be used: {error}\n"
            "If that file is damaged, put the config that the run was started with in its place."
        ) from None
    return _with_compat_version(saved, 1) if sections.get("format") == 1 else saved


def _with_compat_version(config: Config, version: int) -> Config:
    return replace(config, policy=config.policy.model_copy(update={"compat_version": version}))


def _allowed_changes(folder: Path, config: Config) -> list[str]:
    """Describes the changes that are to be logged, and refuses those that make another run."""
    before = flatten(_saved_config(folder).to_sections())
    now = flatten(config.to_sections())
    changes = {
        key: f"{dotted(key)} was {before.get(key, 'not set')} and is now {now.get(key, 'not set')}"
        for key in before | now
        if before.get(key) != now.get(key) and not _FREE_KEYS.fullmatch(dotted(key))
    }
    tunable = {
        ("learners", name, key) for name, each in config.learners.items() for key in each.may_change
    }
    for name, table in config.tables.items():
        if not table.serves_once:
            tunable.add(("tables", name, "capacity"))
    refused = [
        text
        for key, text in changes.items()
        if not (key in tunable or _LOGGED_KEYS.fullmatch(dotted(key)))
    ]
    if refused:
        raise ConfigError(
            f"{folder} holds another run ({'; '.join(refused[:5])}): "
            "choose another --out (MILLPOND_RUN under Compose), or give the config that it had. "
            f"A new run can start from its policy, with --from {folder}"
        )
    return [*changes.values()]


def _log_changes(folder: Path, changes: list[str]) -> None:
    steps = (newest_line(folder / METRICS) or {}).get("env_steps", 0) if changes else 0
    for change in changes:
        log.warning("after %s steps, %s", f"{steps:,}", change)
        append_line(folder / CHANGES, f"after {steps:,} steps, {change}")
