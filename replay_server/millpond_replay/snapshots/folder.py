"""The numbered snapshots in a folder.

That of a graceful stop is named N.final.snapshot until a server starts from it. The name is what
says that nothing has been served since, and so that its paths can be served now.
"""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from millpond_core.files import drafting, rename
from millpond_replay.snapshots.file import DamagedError, verify, write_frames
from millpond_replay.snapshots.frames import Frame

log = logging.getLogger("millpond")
_NAME = re.compile(r"(\d+)(\.final)?\.snapshot(\.damaged)?")


class Found(NamedTuple):
    path: Path
    final: bool


class SnapshotFolder:
    def __init__(self, path: Path, kept: int) -> None:
        self._path, self._kept = path, kept

    def newest_good(self) -> Found | None:
        """Damaged ones are set aside with a warning, and never deleted."""
        every = self._listed()
        for _, path in reversed(every):
            if path.suffix == ".damaged":
                continue
            try:
                verify(path)
            except DamagedError as fault:
                log.warning("the snapshot %s is damaged (%s); trying the one before", path, fault)
                rename(path, path.with_name(f"{path.name}.damaged"))
            else:
                return Found(path, ".final" in path.suffixes and path == every[-1][1])
        if every:
            log.warning("no snapshot in %s can be used, so the tables start empty", self._path)
        return None

    def begin(self) -> None:
        """To be called before anything is served."""
        for _, path in self._listed():
            if path.name.endswith(".final.snapshot"):
                rename(path, path.with_name(path.name.replace(".final", "")))
        for draft in self._path.glob(".*.partial"):
            draft.unlink()

    def add(self, frames: Iterable[Frame], final: bool) -> Path:
        self._path.mkdir(exist_ok=True)
        number = max((number for number, _ in self._listed()), default=0) + 1
        path = self._path / f"{number:06}{'.final' * final}.snapshot"
        with drafting(path) as file:
            write_frames(file, frames)
        for old in [each for _, each in self._listed() if each.suffix == ".snapshot"][
            : -self._kept
        ]:
            old.unlink(missing_ok=True)
        return path

    def _listed(self) -> list[tuple[int, Path]]:
        paths = self._path.iterdir() if self._path.exists() else ()
        return sorted(
            (int(name[1]), path) for path in paths if (name := _NAME.fullmatch(path.name))
        )
