"""The numbered snapshots in a folder.

The snapshot of a graceful stop is named N.final.snapshot until a server starts from it. That name
says that nothing has been served since, and so that steps which are served once can be served now.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from millpond_core.errors import ConfigError
from millpond_core.system.files import open_atomically, remake_folder, rename, why_unwritable
from millpond_replay.snapshots.file import DamagedError, verify, write_frames
from millpond_replay.tables.frames import Frame

log = logging.getLogger("millpond")
_NAME = re.compile(r"(\d+)(\.final)?\.snapshot(\.damaged)?")


class Found(NamedTuple):
    """A snapshot whose checksums are right. `saved_at` is by the wall clock."""

    path: Path
    final: bool
    saved_at: float


class SnapshotFolder:
    """Keeps the newest `kept` snapshots in the folder `path`."""

    def __init__(self, path: Path, kept: int) -> None:
        self._path = path
        self._kept = kept
        self._last_number = 0

    def newest_good(self) -> Found | None:
        """Finds the snapshot to start from. Damaged ones are set aside, and never deleted."""
        with self._refusing_to_start():
            paths = [path for _, path in self._listed()]
            for path in reversed(paths):
                if path.suffix != ".damaged" and self._is_sound(path):
                    final = ".final" in path.suffixes and path == paths[-1]
                    return Found(path, final, saved_at=path.stat().st_mtime)
        if paths:
            raise ConfigError(
                f"every snapshot in {self._path} is damaged: put a copy of one there, or move that "
                "folder away to start with empty tables"
            )
        return None

    def newest(self) -> Path | None:
        """Returns the newest snapshot that has not been set aside, and changes nothing."""
        paths = [path for _, path in self._listed() if path.suffix != ".damaged"]
        return paths[-1] if paths else None

    def begin(self) -> None:
        """Makes no snapshot final any more. A server calls this before it serves anything."""
        with self._refusing_to_start():
            for number, path in self._listed():
                self._last_number = number
                if path.name.endswith(".final.snapshot"):
                    rename(path, path.with_name(path.name.replace(".final", "")))
            for unfinished in self._path.glob(".*.partial"):
                unfinished.unlink()

    def add(self, frames: Iterable[Frame], final: bool) -> Path:
        """Writes a snapshot, and then deletes the oldest ones."""
        if final:
            remake_folder(self._path.parent)
        self._path.mkdir(exist_ok=True)
        # The count goes on in a folder that was made again, so that its files sort last.
        number = max([self._last_number, *(number for number, _ in self._listed())]) + 1
        path = self._path / (f"{number:06}.final.snapshot" if final else f"{number:06}.snapshot")
        with open_atomically(path) as file:
            write_frames(file, frames)
        self._last_number = number
        undamaged = [each for _, each in self._listed() if each.suffix == ".snapshot"]
        for old in undamaged[: -self._kept]:
            old.unlink(missing_ok=True)
        return path

    def explain(self, error: Exception) -> str:
        """Says why a snapshot could not be written."""
        return why_unwritable(self._path.parent, error)

    def _is_sound(self, path: Path) -> bool:
        try:
            verify(path)
        except DamagedError as fault:
            log.warning("the snapshot %s is damaged (%s); trying the one before", path, fault)
            rename(path, path.with_name(f"{path.name}.damaged"))
            return False
        return True

    def _listed(self) -> list[tuple[int, Path]]:
        """Returns each snapshot after its number, oldest first."""
        paths = self._path.iterdir() if self._path.exists() else ()
        return sorted(
            (int(name[1]), path) for path in paths if (name := _NAME.fullmatch(path.name))
        )

    @contextmanager
    def _refusing_to_start(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"cannot use the snapshots in {self._path.parent}: {error}") from None
