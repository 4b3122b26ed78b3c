"""What a table adds to `Store` if it draws with replacement, as a window table does."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from millpond_core.data.arrays import Array
from millpond_core.data.batch import FlatBatch
from millpond_core.data.chunk import Chunk
from millpond_core.data.field_update import FieldUpdate
from millpond_core.data.spec import refuse
from millpond_core.system.shard import Shard
from millpond_replay.tables.requests import Request
from millpond_replay.tables.store import Store

EPOCHS = 1 << 11
"""The epoch that `DrawStore.begin_epoch` gets is below this."""


class DrawStore(Store):
    """Its steps have keys and priorities, and can be listed and edited."""

    @abstractmethod
    def update_priorities(self, keys: Array, priorities: Array) -> int:
        """Applies an update that has passed `checked_update`. Returns how many keys were stale."""

    @abstractmethod
    def top_priorities(self, request: Request) -> FlatBatch:
        """Returns the windows of highest priority, and changes nothing."""

    @abstractmethod
    def update_fields(self, update: FieldUpdate) -> int:
        """Overwrites fields of stored windows. Returns how many keys were stale."""

    @abstractmethod
    def episodes(self, fields: Sequence[str] | None) -> Iterator[FlatBatch]:
        """Lists its steps in pieces for `episodes_in`. The table may be used between pieces."""

    # In a server

    def become(self, shard: Shard) -> None:
        """Learns which shard its server is."""

    def begin_epoch(self, epoch: int) -> None:
        """Learns a number that differs each time a server starts, to keep keys from repeating."""

    def note_elsewhere(self, spare: float, lacking: float, highest: float) -> None:
        """Learns where the other shards stand.

        Args:
            spare: The draws that their windows have earned, and that have not been made.
            lacking: The windows that they lack of their parts of `min_size`.
            highest: Their highest priority.
        """

    def objection_to(self, writer: str, lanes: int, expected: Mapping[str, int]) -> str | None:
        """Says why a writer should get no credit until others have left, if that is so.

        `expected` has the lanes of the writers that have had credit, even if not yet a chunk.
        """
        return None

    def would_spoil_snapshot(self, chunk: Chunk, now: float) -> bool:
        """Says whether the chunk must wait, lest it overwrite steps that `save` has yet to copy."""
        return False


def check_priorities_are_wanted(chunk: Chunk, stores: Sequence[Store]) -> None:
    """Refuses a chunk that has priorities, if none of its tables would use them."""
    if chunk.priority is not None and not any(isinstance(each, DrawStore) for each in stores):
        refuse(f'table "{stores[0].name}" serves paths, which have no priorities')
