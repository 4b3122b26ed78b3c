"""Choosing a run's folder."""

import itertools
import time
from pathlib import Path

from millpond.sources import Source
from millpond_core.errors import ConfigError
from millpond_core.run_folder import METRICS, POLICY


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {path}: {error.strerror}") from None
    return path


def claim_folder(out: str | Path | None, source: Source) -> Path:
    """`out`, unless an earlier run's results are there; by default a new folder under runs/."""
    if out is not None:
        if any((Path(out) / name).exists() for name in (METRICS, POLICY)):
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
