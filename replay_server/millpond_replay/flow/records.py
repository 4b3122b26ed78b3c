"""What a server remembers of its writers between their calls, so that they can resume."""

import secrets
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import BaseModel

from millpond_core.data.arrays import Array
from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath
from millpond_replay.tables.frames import Count, Frame, require

_REMEMBERED_CLIENTS = 100_000
_REMEMBERED_REFUSALS = 64  # This is more than the chunks that a writer can have unanswered.


class Refusal(NamedTuple):
    sequence: int
    reason: str
    run_finished: bool


@dataclass
class WriterRecord:
    """What outlives a writer's call.

    Attributes:
        last_stored: The sequence number of its last chunk that was stored.
        tables: The tables that it writes to.
        refusals: Its last refusals, in case their answers were lost.
        running_returns: The return so far of each lane's episode, or None if its lanes are ended.
        running_lengths: The steps so far of each lane's episode.
    """

    last_stored: int = 0
    tables: list[str] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    running_returns: Array | None = None
    running_lengths: Array | None = None

    def add_refusal(self, refusal: Refusal) -> None:
        self.refusals = [*self.refusals, refusal][-_REMEMBERED_REFUSALS:]


class _SavedWriter(BaseModel):
    last_stored: Count
    tables: list[str]
    refusals: list[Refusal]


class _Saved(BaseModel):
    lineage: Count
    writers: dict[str, _SavedWriter]


class Records:
    """Holds the records of the writers that were heard from last.

    Attributes:
        lineage: A random number that changes whenever a server starts without all that the last
            one knew. It tells a writer that its unanswered chunks may have been served already.
        writers: The record of each writer, by its id.
    """

    def __init__(self) -> None:
        self.lineage = secrets.randbits(62)
        self.writers: OrderedDict[str, WriterRecord] = OrderedDict()

    def remember_writer(self, id: str, record: WriterRecord) -> None:
        self.writers[id] = record
        self.writers.move_to_end(id)
        if len(self.writers) > _REMEMBERED_CLIENTS:
            self.writers.popitem(last=False)

    def save(self) -> Frame:
        """Returns their part of a snapshot's first frame."""
        writers = {id: _SavedWriter(**vars(record)) for id, record in self.writers.items()}
        saved = _Saved(lineage=self.lineage, writers=writers)
        arrays: dict[KeyPath, Array] = {
            ("running", id): record.running_returns.copy()
            for id, record in self.writers.items()
            if record.running_returns is not None
        }
        return Frame("server", saved.model_dump(mode="json"), arrays)

    def restore(
        self, head: Frame, final: bool, tables: Collection[str], dropped: Collection[str] = ()
    ) -> None:
        """Undoes `save`. Only a `final` snapshot has all that its server knew.

        `tables` are those of the snapshot, of which this server has not `dropped`.
        """
        saved = _Saved.model_validate(head.notes)
        if final:
            self.lineage = saved.lineage
        for id, writer in saved.writers.items():
            require(set(writer.tables) <= set(tables), "a writer has an unknown table")
            record = WriterRecord(**vars(writer))
            record.tables = [name for name in record.tables if name not in dropped]
            if ("running", id) in head.arrays:
                record.running_returns = head.column(("running", id), Field("float64")).copy()
            self.writers[id] = record
