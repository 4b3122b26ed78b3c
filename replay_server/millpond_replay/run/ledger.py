"""What even a killed server must remember: the numbers given out, and that the run has finished."""

import errno
import json
import logging
import secrets
from pathlib import Path

from pydantic import BaseModel, Field

from millpond_core.errors import ConfigError
from millpond_core.system.files import why_unwritable, write_atomically
from millpond_core.system.run_folder import FORMAT_VERSION, LEDGER
from millpond_core.system.shard import Shard
from millpond_replay.tables.draw_store import EPOCHS
from millpond_replay.tables.frames import Count

log = logging.getLogger("millpond")

LARGEST_NUMBER = 2**61
"""A seed or a version that a client claims to have had must be below this."""

# The saved ceilings are this far ahead, so that the file is seldom written.
_SEEDS_AHEAD = 1 << 20
_VERSIONS_AHEAD = 1000
_SEEDS_IN_A_BLOCK = 1 << 20


class _Saved(BaseModel):
    """replay-ledger.json. Seeds and versions are ceilings: none above them has been used."""

    format: int = FORMAT_VERSION
    epoch: int = Field(default_factory=lambda: secrets.randbelow(EPOCHS), ge=0)
    seeds: Count = 0
    versions: dict[str, Count] = Field(default_factory=dict)
    finished: bool = False
    shards: int | None = None  # A server that stands alone leaves this out.


class Ledger:
    """Counts seeds, versions and epochs in `folder`. With none, the epoch is random.

    Attributes:
        seeds: The next seed.
        versions: The highest version of each policy that may have been given out.
    """

    def __init__(self, folder: Path | None, shard: Shard | None = None) -> None:
        self.shard = shard or Shard()
        self._path = folder / LEDGER if folder else None
        self._saved = self._read()
        self._check_shards()
        self._saved.epoch = self._saved.epoch % (EPOCHS - 1) + 1
        self.seeds = self._saved.seeds
        self.versions = dict(self._saved.versions)

    @property
    def epoch(self) -> int:
        """The number of this start of the server. It is never 0, as in tables with no server."""
        return self._saved.epoch

    @property
    def finished(self) -> bool:
        """Whether the run has finished, on this server or an earlier one."""
        return self._saved.finished

    def note_finished(self, finished: bool) -> None:
        if finished != self._saved.finished:
            self._saved.finished = finished
            self._write()

    def begin(self) -> None:
        """Saves the new epoch. On a full disk it picks one at random, and the server goes on."""
        if error := self._write():
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise ConfigError(f"cannot write {self._path}: {error.strerror}")
            self._saved.epoch = secrets.randbelow(EPOCHS - 1) + 1

    def reserve_seeds(self, count: int, at_least: int) -> int:
        first = max(self.seeds, at_least)
        if count and self.shard.total > 1:
            first = self._first_own_seeds(first, count)
        self.seeds = first + count
        if self.seeds > self._saved.seeds:
            self._saved.seeds = self.seeds + _SEEDS_AHEAD
            self._write()
        return first

    def next_version(self, name: str) -> int:
        version = self.versions.get(name, 0) + 1
        self.versions[name] = version
        if version > self._saved.versions.get(name, 0):
            self._saved.versions[name] = version - 1 + _VERSIONS_AHEAD
            self._write()
        return version

    def close(self) -> None:
        """Lowers the ceilings to what was used, so that a clean restart leaves no gap."""
        self._saved.seeds = self.seeds
        self._saved.versions = dict(self.versions)
        self._write()

    def _check_shards(self) -> None:
        """Refuses a run's folder that was written by another number of shards."""
        if self._path is None:
            return
        total = self.shard.total
        run = self._path.parents[1] if total > 1 else self._path.parent
        before: int | str = self._saved.shards or total
        if total > 1 and (run / LEDGER).exists():
            before = "no"
        elif total == 1 and any(run.glob(f"shard-*/{LEDGER}")):
            before = "several"
        if before != total:
            raise ConfigError(
                f"{run} holds a run with {before} shards, and this server is {self.shard}: give "
                "it the --shard that it had, or another --out"
            )
        self._saved.shards = total if total > 1 else None

    def _first_own_seeds(self, at_least: int, count: int) -> int:
        """Shards own blocks of seeds by turns. Returns where `count` fit into one of ours."""
        if count > _SEEDS_IN_A_BLOCK:
            raise ConfigError(f"a shard gives out at most {_SEEDS_IN_A_BLOCK:,} seeds at once")
        block = (at_least + count - 1) // _SEEDS_IN_A_BLOCK
        block += (self.shard.number - block) % self.shard.total
        return max(at_least, block * _SEEDS_IN_A_BLOCK)

    def _read(self) -> _Saved:
        try:
            if not (self._path and self._path.exists()):
                return _Saved()
            saved = json.loads(self._path.read_bytes())
            if saved["format"] != FORMAT_VERSION:
                raise ConfigError(
                    f"cannot read {self._path}: its format, {saved['format']}, "
                    "needs a newer Millpond"
                )
            return _Saved.model_validate(saved)
        except OSError as error:
            raise ConfigError(f"cannot read {self._path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError):
            raise ConfigError(
                f"cannot read {self._path}, which is empty or damaged: delete it, and seeds and "
                "versions go on from the highest that the snapshot and the clients know"
            ) from None

    def _write(self) -> OSError | None:
        """Returns the error, after logging it, if the file could not be written."""
        try:
            if self._path:
                write_atomically(
                    self._path, self._saved.model_dump_json(exclude_none=True).encode()
                )
        except OSError as error:
            assert self._path
            log.warning("cannot write %s: %s", self._path, why_unwritable(self._path.parent, error))
            return error
        return None
