"""What a table adds to `Store` if it serves each step once, as a path table does."""

from collections.abc import Callable, Hashable
from typing import Any

from millpond_core.data.chunk import Chunk
from millpond_core.data.spec import Spec
from millpond_replay.tables.settings import QueueSettings
from millpond_replay.tables.store import Store


class QueueStore(Store):
    """It accounts for every step. The defaults suit a table with no limit on policy lag.

    Attributes:
        version: The newest version of the policy that the table measures lag against.
        in_doubt: The reservations that absent samplers may have used, under names that the server
            gives. They take no room, and a final snapshot has them.
    """

    def __init__(self, name: str, settings: QueueSettings, spec: Spec | None = None) -> None:
        super().__init__(name, settings, spec)
        self.version = 0
        self.in_doubt: dict[str, Any] = {}

    def pass_over(self, writer: Hashable, chunk: Chunk) -> None:
        """Takes the place of `insert` for a chunk that an earlier server may have served."""
        self.end_writer(writer)

    def drop(self, reservation: Any, reason: str) -> None:
        """Counts a batch as lost for this reason, and never serves it again."""
        self.consume(reservation)

    # Policy lag

    def check_policy(self, policy: str) -> None:
        """Raises `ConfigError` if the table cannot take steps from a writer of this policy."""

    def check_version(self, version: int | None, highest_of: Callable[[str], int]) -> None:
        """Raises `ChunkError` if the table cannot count the lag of a chunk of this version.

        `highest_of` gives the highest version that a policy of some name has had.
        """

    def note_version(self, policy: str, version: int) -> None:
        """Learns a policy's newest version, and drops the steps that this makes stale."""

    def is_stale(self, version: int | None, after_publishes: int = 0) -> bool:
        """Says whether steps of this version would be dropped, now or after more publishes."""
        return False

    def lowest_rank(self) -> int | None:
        """Returns the `Reservation.rank` that the next batch would start with, if it has steps."""
        return None
