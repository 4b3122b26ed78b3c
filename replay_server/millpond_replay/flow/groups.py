"""Samplers that take their batches together, as the ranks of one learner do.

A table sees a group as one sampler of the members' total size. The group cuts each batch into a
part for each member. Once any member asks for a batch, the table grants it to them all.

Each grant is a numbered *turn*. A member whose call breaks may miss a turn that the others had.
That turn is then given again, with a new batch, and the others drop their parts of it. So all
members get equally many batches.
"""

from dataclasses import replace

from millpond_core.data.batch import FlatBatch
from millpond_core.data.compression import Choice
from millpond_core.errors import ConfigError, MillpondError, ServerUnavailableError
from millpond_core.tensors.convert import batch_on_host
from millpond_replay.flow.feed import Feed
from millpond_replay.flow.sessions import SamplerOpening, SamplerSession, Seat, Take


class Group:
    """Is the peer of the session that stands for all its members, while all are there.

    Each member has a session too, which no feed knows of. Only its `take`, its `last_turn`, and
    its count of batches that are `granted` and not yet used, mean anything.
    """

    def __init__(self, feed: Feed, seat: Seat) -> None:
        self.members: dict[int, SamplerSession] = {}  # They are by rank.
        self._feed = feed
        self._name = seat.group
        self._world_size = seat.world_size
        self._session: SamplerSession | None = None
        self._was_whole = False
        self._last_turn = 0
        # A member that is left from an earlier session may yet report that session's batches used.
        self._leftovers: dict[SamplerSession, int] = {}

    # What members say

    def join(self, member: SamplerSession, seat: Seat) -> None:
        """Adds a member, in place of any earlier one of its rank."""
        if earlier := self.members.get(seat.rank):
            error: MillpondError = ServerUnavailableError("it has connected again")
            if earlier.opening.id != member.opening.id:
                error = MillpondError(f'another sampler is now rank {seat.rank} of "{self._name}"')
            self.leave(earlier, error)
        for other in self.members.values():
            self._check_alike(member.opening, other.opening)
        members = self.members | {seat.rank: member}
        opening = _opening_for_all([members[rank].opening for rank in sorted(members)])
        self._feed.check_limits(opening.request)
        self._feed.store.check_request(opening.request)
        self.members = dict(sorted(members.items()))
        self._world_size = seat.world_size
        member.last_turn = seat.last_turn
        if len(members) == self._world_size:
            # A new sampler has had no turn, and starts wherever the others are.
            turns = [each.last_turn for each in members.values() if each.last_turn]
            self._last_turn = min(turns, default=0)
            last_batch = max(each.last_batch for each in members.values())
            self._session = SamplerSession(peer=self, opening=opening, last_batch=last_batch)
            self._feed.samplers.append(self._session)
            self._was_whole = True

    def leave(self, member: SamplerSession, error: Exception | None) -> None:
        """Ends a member's call. The others wait until its rank is back."""
        self.members = {rank: each for rank, each in self.members.items() if each is not member}
        self._leftovers.pop(member, None)
        if session := self._session:
            self._session = None
            self._feed.detach(session, None)
            self.recall()
            for other in self.members.values():
                self._leftovers[other] = self._leftovers.get(other, 0) + other.granted
                other.granted = 0
        member.peer.end(error)

    def used(self, member: SamplerSession) -> None:
        """Counts a batch as served once its last part has been used."""
        if member.take:  # It asked while this batch was on its way, and wants no other yet.
            member.take = None
            member.peer.again()
        if self._leftovers.get(member):
            self._leftovers[member] -= 1
            return
        if not (member.granted and self._session):
            raise MillpondError('"used" is for a batch that has been granted')
        member.granted -= 1
        if self._session.granted > max(each.granted for each in self.members.values()):
            self._feed.use(self._session)

    def pass_takes_on(self, now: float, finished: bool) -> None:
        """Asks the table for a batch if any member waits, or says why the group cannot."""
        for member in self.members.values():
            if member.take and (member.granted or self._leftovers.get(member)):
                member.take = None  # It asked while a grant was on its way.
                member.peer.again()
        deadlines = [each.take.deadline for each in self.members.values() if each.take]
        session = self._session
        if not deadlines:
            return
        # A member may be only so far ahead of another, except to empty the table at the end.
        if session and (finished or session.granted < session.opening.prefetch):
            session.take = Take(batch_id=0, deadline=min(deadlines))
            session.hungry = True
        elif finished and self._was_whole and not session:
            self._end_members(None)
        else:
            self._tell_the_overdue(now, f'group "{self._name}" is waiting for {self._awaited()}')

    # What the table says

    def has_room(self, most_batches: int) -> bool:
        return all(each.peer.has_room(most_batches) for each in self.members.values())

    def batch(self, batch_id: int, batch: FlatBatch, compress: Choice) -> None:
        members = list(self.members.values())
        parts = batch_on_host(batch, compress).split([each.request.size or 1 for each in members])
        for member, part in zip(members, parts, strict=True):
            member.last_batch = batch_id
            member.peer.batch(batch_id, part, compress)

    def granted(self, batch_id: int, turn: int = 0) -> None:
        self._last_turn += 1
        for member in self.members.values():
            member.granted += 1
            member.last_turn = max(member.last_turn, self._last_turn)
            member.peer.granted(batch_id, self._last_turn)

    def uses_on_their_way(self) -> int:
        return 0  # Only a sampler that claims batches is asked, and a group claims none.

    def recall(self) -> None:
        for member in self.members.values():
            member.peer.recall()

    def again(self) -> None:
        for member in self.members.values():
            if member.take:
                member.take = None
                member.peer.again()

    def taken(self) -> None:
        raise AssertionError("a group's batches are granted, and never taken")

    def starved(self, reason: str) -> None:
        takes = [each.take for each in self.members.values() if each.take]
        self._tell_the_overdue(min((each.deadline for each in takes), default=0.0), reason)

    def end(self, error: Exception | None) -> None:
        if self._session:  # Otherwise it is `leave` that has ended the session.
            self._session = None
            self._end_members(error)

    # Helpers

    def _end_members(self, error: Exception | None) -> None:
        members, self.members = self.members, {}
        for member in members.values():
            member.peer.end(error)

    def _tell_the_overdue(self, now: float, reason: str) -> None:
        for member in self.members.values():
            if member.take and member.take.deadline <= now:
                member.take = None
                member.peer.starved(reason)

    def _awaited(self) -> str:
        if absent := [rank for rank in range(self._world_size) if rank not in self.members]:
            return f"rank {absent[0]} to open its sampler"
        slowest = max(self.members, key=lambda rank: self.members[rank].granted)
        return f"rank {slowest} to use the batches that it has"

    def _check_alike(self, new: SamplerOpening, other: SamplerOpening) -> None:
        def outline(opening: SamplerOpening) -> object:
            assert opening.seat
            request = opening.request
            return opening.seat.world_size, request.size is None, replace(request, size=None)

        if outline(new) != outline(other):
            raise ConfigError(
                f'the samplers of group "{self._name}" must agree on world_size, length, fields, '
                "shares and beta, and on whether they have a size"
            )


def _opening_for_all(openings: list[SamplerOpening]) -> SamplerOpening:
    first = openings[0]
    size = sum(each.request.size or 0 for each in openings)
    return SamplerOpening(
        table=first.table,
        request=replace(first.request, size=size or None),
        prefetch=min(each.prefetch for each in openings),
        seat=first.seat,
        runs_ahead=all(each.runs_ahead for each in openings),
        round_trip=max(each.round_trip for each in openings),
        shares_memory=all(each.shares_memory for each in openings),
    )
