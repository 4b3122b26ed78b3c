"""Files that are either whole or as they were, and folders that have one owner."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from millpond_core.errors import ConfigError


@contextmanager
def drafting(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with drafting(path) as file:
        file.write(data)


def rename(old: Path, new: Path) -> None:
    """So that it outlives a power cut."""
    old.replace(new)
    folder = os.open(new.parent, os.O_RDONLY)
    try:
        with suppress(OSError):  # not every file system can
            os.fsync(folder)
    finally:
        os.close(folder)


@contextmanager
def locked(folder: Path, role: str) -> Iterator[None]:
    """Keeps any other process of that role out of the folder, which it makes if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / f".{role.replace(' ', '-')}.lock").open("w")
    except OSError as error:
        raise ConfigError(f"cannot write to the folder {folder}: {error.strerror}") from None
    with lock:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another {role} is writing to {folder}") from None
        yield
