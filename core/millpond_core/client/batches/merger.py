"""Joins a sampler's streams into one, whether they are of several tables, shards, or both."""

from collections.abc import Mapping

from millpond_core.client.batches.inbox import Arrival, Inbox
from millpond_core.client.batches.sources import Source
from millpond_core.client.shards.agreement import check_shards_agree
from millpond_core.client.table_calls import decode_description
from millpond_core.proto import replay_pb2 as pb


class Merger:
    """Acknowledges the parts of a batch only as it hands the whole over.

    So a sampler that is closed, or that gives up waiting, has used none of them.

    Args:
        sources: The source of each table, by that table's index in the mix.
    """

    def __init__(self, sources: Mapping[int, Source]) -> None:
        self.sources = sources
        self.inboxes = [inbox for source in sources.values() for inbox in source.inboxes]
        self._has_begun = self._is_waiting = False

    @property
    def is_over(self) -> bool:
        """Whether the shards of a finished run cannot fill another batch."""
        return any(source.is_over for source in self.sources.values())

    def begin(self) -> None:
        """Starts ordering parts. Any sooner, the first shard to answer would fill whole batches."""
        self._has_begun = True
        self.update()

    def take(self, waited: float = 0.0) -> dict[int, Arrival] | None:
        """Returns each table's part of the next batch, or None if that is not whole yet."""
        self.update()
        if self.awaited():
            self.update()  # A part may just have been found stale.
            return None
        parts = {number: source.use(waited) for number, source in self.sources.items()}
        self._is_waiting = False
        self.update()
        return parts

    def awaited(self) -> list[Inbox]:
        """Returns the streams that the next batch has to wait for."""
        return [inbox for source in self.sources.values() for inbox in source.awaited()]

    def want(self) -> None:
        """Begins to wait for the next batch."""
        self._is_waiting = True
        self.update()

    def give_up(self) -> None:
        """Ends the wait. The batch may yet come, and otherwise the awaited streams say why not."""
        self._is_waiting = False
        for inbox in self.awaited():
            inbox.give_up()

    def receive(self, inbox: Inbox, message: pb.SampleResponse, arrival: Arrival | None) -> None:
        inbox.receive(message, arrival)
        if message.HasField("opened"):
            self._check_tables()
        self.update()

    def update(self) -> None:
        """Acts on whatever has changed."""
        for source in self.sources.values() if self._has_begun else ():
            source.update(self._is_waiting)

    def _check_tables(self) -> None:
        for source in self.sources.values():
            table = source.inboxes[0].opening.table
            answers = [each.opened for each in source.inboxes if each.opened]
            if len(answers) > 1:
                check_shards_agree(table, [decode_description(each.table) for each in answers])
