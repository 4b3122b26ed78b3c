"""The writer of Millpond's own actors."""

from collections.abc import Mapping, Sequence
from typing import Any

from millpond_core.client.writer import Writer
from millpond_core.data.tree import Tree
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.run_info import Total


class ActorWriter(Writer):
    """A `Writer` that also reports what the environment logged, and manages its credit.

    Args:
        asks_early: Whether it asks for the next credit just before it sends a chunk, so that the
            server can grant the credit before it stores the chunk. The actor must then call
            `next_policy` after every chunk. If not, the actor must `give_credit_back` before it
            waits for anything else.
    """

    def __init__(self, *arguments: Any, asks_early: bool, **options: Any) -> None:
        self._asks_early = asks_early
        self._next_head = pb.WriteRequest.Chunk()
        super().__init__(*arguments, **options)

    def write_with_totals(
        self,
        columns: Tree,
        state: Tree | None,
        totals: Mapping[str, Total],
        first_versions: Sequence[int] = (),
    ) -> None:
        """Writes a chunk, with what the environment logged during its steps.

        `first_versions` may have, for each lane, the version that chose its first step's action.
        """
        logged = {name: pb.WriteRequest.Total(**total._asdict()) for name, total in totals.items()}
        self._next_head = pb.WriteRequest.Chunk(logged=logged, first_versions=first_versions)
        self.write(columns, state=state)

    def give_credit_back(self) -> None:
        """Lets other writers have what is left of its credit, unless it has asked for more."""
        nothing = pb.WriteRequest.WantCredit(
            lanes=self._lanes or 1, length=0, after_sequence=self._sequence
        )
        with self._stream.lock:
            if self.credit and self._opened and not self._credit_request:
                self._stream.send(pb.WriteRequest(want_credit=nothing))
        self.credit = 0

    def _before_sending(self, head: pb.WriteRequest.Chunk) -> None:
        head.MergeFrom(self._next_head)
        self._next_head.Clear()
        if self._asks_early:
            self._ask_for_credit()
