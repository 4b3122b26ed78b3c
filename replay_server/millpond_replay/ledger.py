"""Numbers that must never be given out twice, even by a server that was killed."""

import errno
import json
import logging
import secrets
from pathlib import Path

from pydantic import BaseModel, Field

from millpond_core.errors import ConfigError
from millpond_core.files import write_atomically
from millpond_core.run_folder import FORMAT_VERSION, LEDGER
from millpond_replay.snapshots.frames import Count
from millpond_replay.windows.keys import EPOCHS

log = logging.getLogger("millpond")
_SEEDS_AHEAD, _VERSIONS_AHEAD = 1 << 20, 1000


class _Page(BaseModel):
    """Seeds and versions are ceilings, saved before a number above the last ones is used."""

    format: int = FORMAT_VERSION
    epoch: int = Field(default_factory=lambda: secrets.randbelow(EPOCHS), ge=0)
    seeds: Count = 0
    versions: dict[str, Count] = Field(default_factory=dict)


class Ledger:
    """With no folder it keeps nothing, and its epoch is random. That is never 0, which is the
    epoch of tables with no server.
    """

    def __init__(self, folder: Path | None) -> None:
        self._path, self._page = folder and folder / LEDGER, _Page()
        try:
            if self._path and self._path.exists():
                saved = json.loads(self._path.read_bytes())
                if saved["format"] != FORMAT_VERSION:
                    raise ValueError(f"its format, {saved['format']}, needs a newer Millpond")
                self._page = _Page.model_validate(saved)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ConfigError(f"cannot read {self._path}: {error}") from None
        self.epoch = self._page.epoch = self._page.epoch % (EPOCHS - 1) + 1
        self.seeds, self.versions = self._page.seeds, dict(self._page.versions)
        """The next seed, and by policy the highest version that may have been given out."""

    def begin(self) -> None:
        """Saves the epoch. Only a full disk is put up with."""
        if (error := self._save()) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise ConfigError(f"cannot write {self._path}: {error.strerror}")
        if error:
            self.epoch = self._page.epoch = secrets.randbelow(EPOCHS - 1) + 1

    def reserve_seeds(self, count: int, at_least: int) -> int:
        first = max(self.seeds, at_least)
        self.seeds = first + count
        if self.seeds > self._page.seeds:
            self._page.seeds = self.seeds + _SEEDS_AHEAD
            self._save()
        return first

    def next_version(self, name: str) -> int:
        self.versions[name] = version = self.versions.get(name, 0) + 1
        if version > self._page.versions.get(name, 0):
            self._page.versions[name] = version - 1 + _VERSIONS_AHEAD
            self._save()
        return version

    def close(self) -> None:
        """Lowers the ceilings to what was used, so that a clean restart leaves no gap."""
        self._page.seeds, self._page.versions = self.seeds, dict(self.versions)
        self._save()

    def _save(self) -> OSError | None:
        try:
            if self._path:
                write_atomically(self._path, self._page.model_dump_json().encode())
        except OSError as error:
            log.warning("cannot write %s: %s", self._path, error.strerror)
            return error
        return None
