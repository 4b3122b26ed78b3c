"""Writing files atomically, and locking a folder against a second process."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from millpond_core.errors import ConfigError

log = logging.getLogger("millpond")


@contextmanager
def open_atomically(path: Path, previous: Path | None = None) -> Iterator[BinaryIO]:
    """Opens a temporary file, which replaces `path` once it is whole and on the disk.

    The file that it replaces is kept as `previous`, if that is given.
    """
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if previous and path.exists():
            path.replace(previous)
        rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes, previous: Path | None = None) -> None:
    """Writes `data` to `path`. After a crash the file is either whole or as it was."""
    with open_atomically(path, previous) as file:
        file.write(data)


def append_line(path: Path, text: str) -> int:
    """Appends a whole line or none, even if the disk fills up. Returns the file's new size."""
    data = text.encode() + b"\n"
    with path.open("ab", 0) as file:
        size_before = file.tell()
        if file.write(data) < len(data):
            file.truncate(size_before)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return size_before + len(data)


def rename(old: Path, new: Path) -> None:
    """Renames a file and syncs its folder, so that the new name outlives a power cut."""
    old.replace(new)
    folder = os.open(new.parent, os.O_RDONLY)
    try:
        with suppress(OSError):  # Not every file system can sync a folder.
            os.fsync(folder)
    finally:
        os.close(folder)


def why_unwritable(folder: Path, error: Exception) -> str:
    """Says why a file could not be written to a run's folder, and what to do if it has gone."""
    if not folder.exists():
        return f"{folder} has been moved or deleted; move it back, and saving goes on"
    return (isinstance(error, OSError) and error.strerror) or str(error)


def remake_folder(folder: Path) -> None:
    """Makes a run's folder again if it has gone, so that the last save is not lost."""
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        log.warning(
            "%s was moved or deleted during the run, so the last save goes to a new folder of that "
            "name: copy its files over those of the moved folder",
            folder,
        )


@contextmanager
def locked(folder: Path, role: str) -> Iterator[None]:
    """Keeps any other process of that role out of the folder, which it makes if need be."""
    import fcntl  # Windows lacks it, and the light client imports this module.

    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / f".{role.replace(' ', '-')}.lock").open("w")
    except OSError as error:
        raise ConfigError(f"cannot write to the folder {folder}: {error.strerror}") from None
    with lock:
        with suppress(OSError):  # Some network file systems have no locks.
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another {role} is writing to {folder}") from None
        yield
