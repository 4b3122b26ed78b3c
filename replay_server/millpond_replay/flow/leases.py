"""Credit as leases: granted round-robin, spent by chunks, and reclaimed from a hung writer.

How much credit there is to grant is each table's own decision.
"""

import math
from collections import Counter
from collections.abc import Callable

from millpond_replay.flow.feed import Feed
from millpond_replay.flow.feeds import Feeds
from millpond_replay.flow.sessions import CreditRequest, Lease, WriterSession, log
from millpond_replay.run.policies import Policies, Published


class Leases:
    """Keeps the leases of writers and of their tables.

    Attributes:
        line: The writers that wait for credit, in the order in which they asked.
    """

    def __init__(self, feeds: Feeds, policies: Policies) -> None:
        self.line: list[WriterSession] = []
        self._pacers_in_line: Counter[frozenset[str]] = Counter()
        self._feeds = feeds
        self._policies = policies

    def ask(self, writer: WriterSession, request: CreditRequest) -> None:
        """Puts a writer in line, if it wants steps. Its earlier credit ends with its last chunk."""
        for lease in writer.leases:
            lease.until = min(lease.until, request.after_sequence)
        self._revoke(writer, lambda lease: lease.until <= writer.answered)
        if not request.length:
            return
        if writer.credit_request is None:
            self.line.append(writer)
            self._pacers_in_line[frozenset(writer.pacers)] += 1
        writer.credit_request = request

    def leave(self, writer: WriterSession) -> None:
        """Takes a writer out of the line, and ends all its leases."""
        if writer.credit_request:
            self._take_out_of_line(writer)
        self._revoke(writer, lambda _: True)

    def grant(self, now: float) -> None:
        """Goes down the line. A writer that has to wait is not overtaken at its tables."""
        exhausted: set[str] = set()
        for writer in list(self.line):
            request = writer.credit_request
            assert request
            policy = self._policies.get(writer.opening.policy)
            # A shard may have yet to get the version that the writer had from another.
            if policy is None or policy.version < writer.opening.version:
                continue
            if policy.is_last:
                writer.peer.finished()
                self.leave(writer)
                continue
            if exhausted.intersection(writer.pacers):
                continue
            if not writer.admitted and self._hold_back_as_one_too_many(writer):
                continue
            feeds = [self._feeds[name] for name in writer.pacers]
            ahead = request.after_sequence > writer.answered
            length = min(
                feed.store.allowance(request.lanes, request.length, feed.demand(), ahead)
                for feed in feeds
            )
            if length:
                self._lend(writer, request._replace(length=length), feeds, policy, now)
            elif not ahead:
                # One whose chunk is still on its way may be hung, so it holds nobody up.
                exhausted.update(writer.pacers)
                if all(pacers & exhausted for pacers in +self._pacers_in_line):
                    return

    def spend(self, writer: WriterSession, length: int, now: float) -> None:
        """Charges a writer for the chunk that was just answered."""
        if not writer.leases:
            return
        for lease in writer.leases:
            if lease.after < writer.answered <= lease.until:
                feeds = [self._feeds[name] for name in writer.pacers]
                counting_on_it = [feed for feed in feeds if feed.leases.discard(lease)]
                lease.length -= length
                for feed in counting_on_it:
                    feed.leases.add(lease)
                # A writer that is slow, not hung, earns longer leases, but only step by step.
                writer.lease_seconds = min(3 * (now - lease.granted_at), 2 * lease.seconds)
        self._revoke(writer, lambda lease: lease.length <= 0 or lease.until <= writer.answered)

    def reclaim(self, now: float) -> None:
        """Stops counting on steps that are overdue, or that would be stale when they came."""
        for feed in self._feeds.values():
            leases, is_stale = feed.leases, feed.is_stale
            if now < leases.soonest_end and not any(map(is_stale, leases.versions)):
                continue
            for lease in [each for each in leases if is_stale(each.version) or each.ends_at <= now]:
                leases.discard(lease)
                feed.expired_leases += not is_stale(lease.version)
            leases.soonest_end = min((each.ends_at for each in leases), default=math.inf)

    def _hold_back_as_one_too_many(self, writer: WriterSession) -> bool:
        """Says whether a new writer must wait for others to leave, and if so tells it why."""
        for store in self._feeds.draw_stores(writer.tables):
            writers = self._feeds[store.name].writers
            admitted = {other.id: other.lanes for other in writers if other.admitted}
            if objection := store.objection_to(writer.id, writer.lanes, admitted):
                if objection != writer.notice:
                    if not writer.notice:
                        log.warning("%s gets no credit: %s", writer.name, objection)
                    writer.notice = objection
                    writer.peer.notice(objection)
                return True
        return False

    def _lend(
        self,
        writer: WriterSession,
        granted: CreditRequest,
        feeds: list[Feed],
        policy: Published,
        now: float,
    ) -> None:
        usual_seconds = min(feed.store.settings.lease_seconds for feed in feeds)
        lease = Lease(
            lanes=granted.lanes,
            length=granted.length,
            version=policy.version,
            granted_at=now,
            seconds=max(usual_seconds, writer.lease_seconds),
            after=granted.after_sequence,
        )
        writer.leases.append(lease)
        writer.admitted = True
        for feed in feeds:
            feed.leases.add(lease)
        self._take_out_of_line(writer)
        weights = None if policy.version == writer.version_sent else policy.weights
        writer.peer.credit(granted.length, policy.version, weights)
        writer.version_sent = policy.version

    def _take_out_of_line(self, writer: WriterSession) -> None:
        self.line.remove(writer)
        self._pacers_in_line[frozenset(writer.pacers)] -= 1
        writer.credit_request = None

    def _revoke(self, writer: WriterSession, is_over: Callable[[Lease], bool]) -> None:
        for lease in [each for each in writer.leases if is_over(each)]:
            writer.leases.remove(lease)
            for name in writer.pacers:
                self._feeds[name].leases.discard(lease)
