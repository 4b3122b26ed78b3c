"""Samplers that get their batches together, as the ranks of one learner do."""

from dataclasses import replace

from millpond_core.errors import ConfigError
from millpond_replay.flow.sessions import SamplerOpening, SamplerSession, Seat
from millpond_replay.tables.requests import Request


class Group:
    """A table forms each batch for all the members at once, and each gets its slice.

    A sampler that has no group is alone in one. A member that rewinds gives back only its own
    slices, which are then formed again for it alone. So all members get equally many batches, and
    no step is served twice whatever the others have used.

    Attributes:
        members: The samplers that are connected, in the order of their ranks.
        has_been_whole: Whether all ranks have been there together.
        has_been_checked: Whether a batch of it has passed the server's limits.
    """

    def __init__(self, seat: Seat) -> None:
        self.name = seat.group
        self.members: list[SamplerSession] = []
        self.has_been_whole = False
        self.has_been_checked = False
        self._world_size = seat.world_size
        self._starts: dict[int, tuple[str, int]] = {}  # By rank: a sampler's id, and its start.

    def request_with(self, opening: SamplerOpening) -> Request:
        """Returns what a whole batch would be with this sampler in its seat.

        Raises:
            ConfigError: It does not ask for what the others do.
        """

        def outline(each: SamplerOpening) -> object:
            request = each.request
            return each.seat.world_size, request.size is None, replace(request, size=None)

        others = [each for each in self.members if each.opening.seat.rank != opening.seat.rank]
        if any(outline(opening) != outline(each.opening) for each in others):
            raise ConfigError(
                f'the samplers of group "{self.name}" must agree on world_size, length, fields, '
                "shares, beta and transitions, and on whether they have a size"
            )
        return _joint([opening.request, *(each.request for each in others)])

    def used_by(self, opening: SamplerOpening) -> int:
        """Returns the last batch that a joining member has used. A new one starts with the rest."""
        if opening.used_through is not None:
            return opening.used_through
        rank = opening.seat.rank
        # If the answer to its first call was lost, it must still start where it was told to.
        if self._starts.get(rank, ("", 0))[0] != opening.id:
            self._starts[rank] = opening.id, self.used
        return self._starts[rank][1]

    def add(self, member: SamplerSession) -> None:
        self.members = sorted([*self.members, member], key=lambda each: each.opening.seat.rank)
        self.has_been_whole |= self.is_whole

    @property
    def is_whole(self) -> bool:
        return len(self.members) == self._world_size

    @property
    def request(self) -> Request:
        """What a whole batch is."""
        return _joint([each.request for each in self.members])

    @property
    def leader(self) -> SamplerSession:
        """The member whose acknowledgements stand for the group's: see `leaders`."""
        return max(leaders(self.members), key=lambda each: each.used)

    @property
    def used(self) -> int:
        """The last batch that the group has begun to train on."""
        return self.leader.used if self.members else 0

    def next_in_line(self) -> tuple[int, list[SamplerSession], Request]:
        """Returns the next batch to form: its number, the members that lack it, and its request."""
        number = min(each.formed for each in self.members) + 1
        lacking = [each for each in self.members if each.formed < number]
        return number, lacking, _joint([each.request for each in lacking])

    def obstacle(self) -> str | None:
        """Says which rank the next batch has to wait for, if any."""
        if not self.is_whole:
            ranks = {each.opening.seat.rank for each in self.members}
            absent = next(rank for rank in range(self._world_size) if rank not in ranks)
            return f'group "{self.name}" is waiting for rank {absent} to open its sampler'
        number, lacking, _ = self.next_in_line()
        for each in lacking:
            if number - each.used > each.opening.prefetch:
                rank = each.opening.seat.rank
                return (
                    f'group "{self.name}" is waiting for rank {rank} to use the batches that it has'
                )
        return None


def leaders(members: list[SamplerSession]) -> list[SamplerSession]:
    """Returns the members that speak for the others.

    If one publishes the policy, only it knows whether a publish comes before the next batch.
    """
    return [each for each in members if each.published] or members


def _joint(requests: list[Request]) -> Request:
    if len(requests) == 1:
        return requests[0]
    return replace(requests[0], size=sum(each.size or 0 for each in requests) or None)
