"""Choosing a run's folder, and going back to one."""

import itertools
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from millpond import sources
from millpond.config import Config
from millpond.sources import Source
from millpond_core.errors import ConfigError
from millpond_core.files import locked, write_atomically
from millpond_core.run_folder import CHECKPOINT, CONFIG, METRICS, POLICY
from millpond_core.tree import dotted, flatten

# All that may change when a run is resumed: its length, its hardware, and the care that is taken.
_FREE_KEYS = re.compile(
    r"run\.(steps|until_return|actors)|actor\.(?!chunk_length).*|server\..*"
    r"|(tables|learners)\.[^.]+\.(device|compress|threads|checkpoint_seconds|lease_seconds)"
)


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {path}: {error.strerror}") from None
    return path


@contextmanager
def run_folder_of(
    role: str, out: str | Path | None, source: Source, config: Config
) -> Iterator[Path]:
    """`out`, if it is unused or has a checkpoint of this run; by default a new folder under runs/.

    It gets the config, and no other process of this role can have it.
    """
    folder = _new_folder(source) if out is None else Path(out)
    with locked(folder, role):
        if (folder / CHECKPOINT).exists():
            _check_same_run(folder, config)
        elif any((folder / name).exists() for name in (METRICS, POLICY)):
            raise ConfigError(f"{out} holds the results of another run: choose another --out")
        text, path = config.to_toml().encode(), folder / CONFIG
        try:
            if not (path.exists() and path.read_bytes() == text):
                write_atomically(path, text)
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
