"""Opens a snapshot's tables in this process, with no server and no config."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.errors import ConfigError, DamagedFileError, MillpondError
from millpond_core.system.run_folder import SNAPSHOTS
from millpond_replay.snapshots.contents import Outline, fill_tables, read_outlines, read_run
from millpond_replay.snapshots.file import DamagedError
from millpond_replay.snapshots.folder import SnapshotFolder
from millpond_replay.tables.kinds import make_table, parse_table
from millpond_replay.tables.paths.table import PathTable
from millpond_replay.tables.scorers.base import Scorer
from millpond_replay.tables.scorers.settings import EVENT, RING, SCORERS
from millpond_replay.tables.table import Table, lend
from millpond_replay.tables.windows.table import WindowTable

# With no writers, a limiter would only keep a reader waiting.
_NO_LIMITER = {"min_size": 1, "samples_per_insert": None, "tolerance": None}


def open_snapshot(path: str | Path, *, device: str = "cpu") -> dict[str, Any]:
    """Reads the tables of a snapshot. Nothing on the disk changes, so its run may be going on.

    A window table comes without its limiter. A path table has steps only in the snapshot of a
    graceful stop.

    Args:
        path: A snapshot's file. Or a run's folder, or a server's, for the newest snapshot there.
        device: Where the tables keep their steps.

    Returns:
        Each `WindowTable` or `PathTable`, by its name.

    Raises:
        ConfigError: There is no such snapshot, or a table would not fit in memory.
        MillpondError: The file is damaged.
    """
    file = find_snapshot(path)
    try:
        tables = {name: _empty(name, each, device) for name, each in read_outlines(file).items()}
        with ExitStack() as stack:
            fill_tables(file, {name: stack.enter_context(lend(t)) for name, t in tables.items()})
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except DamagedError as fault:
        raise DamagedFileError(f"{file} is not a sound snapshot ({fault}): try another") from None
    return tables


def find_snapshot(path: str | Path) -> Path:
    """Returns the file that `open_snapshot` would read."""
    given = Path(path)
    folder = given / SNAPSHOTS if (given / SNAPSHOTS).is_dir() else given
    try:
        file = SnapshotFolder(folder, kept=0).newest() if folder.is_dir() else given
        if file is None and any(given.glob("shard-*")):
            raise ConfigError(
                f"{given} is a run of shards: give each of its folders shard-I in turn"
            )
        if file is None:
            raise ConfigError(f"{given} has no snapshot: a server writes them under its --out")
    except OSError as error:
        raise ConfigError(f"cannot read {given}: {error.strerror}") from None
    return file


def saved_tables(folder: Path) -> tuple[str | None, dict[str, dict[str, Any]]]:
    """Returns the environment's id and each table's section, from a server's newest snapshot.

    Only the start of the file is read. If there is none, or it is damaged, both are empty.
    """
    # The server reports a snapshot that it cannot use, and falls back on an earlier one.
    with suppress(MillpondError, OSError, ValueError):
        if file := SnapshotFolder(folder / SNAPSHOTS, kept=0).newest():
            environment = read_run(file).environment
            tables = {name: each.settings for name, each in read_outlines(file).items()}
            return environment.id if environment else None, tables
    return None, {}


class _AbsentScorer(Scorer):
    """Stands in for a user's scorer, so that its ranks and archives open without its code."""

    reads = ("terminated",)

    def __init__(self, marks: Sequence[str]) -> None:
        super().__init__()
        self.marks = marks

    def score(self, windows: Batch) -> tuple[Tensor, Mapping[str, Tensor]]:
        zeros = windows.info.mask[:, 0] * 0
        return zeros, dict.fromkeys(self.marks, zeros)


def _empty(name: str, outline: Outline, device: str) -> Table:
    """Makes a table that can take what the snapshot has under this name."""
    section = outline.settings | {"device": device}
    changes: dict[str, Any] = dict(_NO_LIMITER)
    if section["kind"] == "window" and EVENT in (sources := outline.notes["served"]):
        scorer = section["scorer"]
        if not (isinstance(scorer, Mapping) and scorer["kind"] in SCORERS.names):
            section["scorer"] = None
            changes["scorer"] = _AbsentScorer([s for s in sources if s not in (RING, EVENT)])
    settings = parse_table(section, f"tables.{name}")
    keywords = settings.model_dump(exclude={"kind"})
    if settings.kind == "window":
        return WindowTable(name, **keywords | changes)
    return PathTable(name, **keywords) if settings.kind == "path" else make_table(name, settings)
