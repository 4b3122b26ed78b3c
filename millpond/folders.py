"""Choosing a run's folder, and going back to one."""

import fcntl
import itertools
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from millpond import sources
from millpond.config import Config
from millpond.sources import Source
from millpond_core.errors import ConfigError
from millpond_core.files import write_atomically
from millpond_core.run_folder import CHECKPOINT, CONFIG, LOCK, METRICS, POLICY
from millpond_core.tree import dotted, flatten

# How long a run goes on, and on what hardware: all that may change when it is resumed.
_FREE_KEYS = re.compile(
    r"run\.(steps|until_return|actors)|actor\.(device|runner|workers)"
    r"|(tables|learners)\.[^.]+\.(device|threads)"
)


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {path}: {error.strerror}") from None
    return path


def claim_folder(out: str | Path | None, source: Source) -> Path:
    """`out`, unless an earlier run's results are there; by default a new folder under runs/."""
    if out is not None:
        if any((Path(out) / name).exists() for name in (METRICS, POLICY, CHECKPOINT)):
            raise ConfigError(f"{out} holds the results of another run: choose another --out")
        return make_folder(Path(out))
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


@contextmanager
def learner_folder(out: Path | None, source: Source, config: Config) -> Iterator[Path]:
    """As `claim_folder`, or one with a checkpoint of this run. No other learner can have it."""
    resuming = out is not None and (out / CHECKPOINT).exists()
    folder = out if out is not None and resuming else claim_folder(out, source)
    try:
        lock = (folder / LOCK).open("w")
    except OSError as error:
        raise ConfigError(f"cannot write to the folder {folder}: {error.strerror}") from None
    with lock:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another learner is writing to {folder}") from None
        if resuming:
            _check_same_run(folder, config)
        write_atomically(folder / CONFIG, config.to_toml().encode())
        yield folder


def _check_same_run(folder: Path, config: Config) -> None:
    # Parsed, so that keys which a later version adds have their defaults on both sides.
    saved = Config.parse(sources.read(folder / CONFIG))
    before, now = flatten(saved.to_sections()), flatten(config.to_sections())
    changes = [
        f"{dotted(key)} was {before.get(key, 'not set')} and is now {now.get(key, 'not set')}"
        for key in before | now
        if before.get(key) != now.get(key) and not _FREE_KEYS.fullmatch(dotted(key))
    ]
    if changes:
        raise ConfigError(
            f"{folder} holds another run ({'; '.join(changes[:5])}): "
            "choose another --out (MILLPOND_RUN under Compose), or give the config that it had"
        )
