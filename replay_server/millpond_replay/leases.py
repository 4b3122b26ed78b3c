"""Credit as leases: granted round-robin, spent by chunks, and reclaimed from a hung writer."""

from collections.abc import Callable, Mapping

from millpond_replay.feed import Feed
from millpond_replay.records import Published
from millpond_replay.sessions import Lease, Want, WriterSession


class Leases:
    def __init__(self, feeds: Mapping[str, Feed]) -> None:
        self.line: list[WriterSession] = []
        self._feeds = feeds

    def ask(self, writer: WriterSession, want: Want) -> None:
        for lease in writer.leases:
            lease.until = min(lease.until, want.after_sequence)
        self.revoke(writer, lambda lease: lease.until <= writer.answered)
        if writer.want is None:
            self.line.append(writer)
        writer.want = want

    def leave(self, writer: WriterSession) -> None:
        if writer.want:
            self.line.remove(writer)
            writer.want = None
        self.revoke(writer, lambda _: True)

    def grant(self, policies: Mapping[str, Published], now: float) -> None:
        """Goes down the line. A writer that has to wait is not overtaken at its tables."""
        busy: set[str] = set()
        for writer in list(self.line):
            want = writer.want
            assert want
            if writer.policy not in policies or busy.intersection(writer.pacers):
                continue
            feeds = [self._feeds[name] for name in writer.pacers]
            ahead = want.after_sequence > writer.answered
            length = min(feed.allowance(want.lanes, want.length, ahead) for feed in feeds)
            if length == 0:
                # One whose chunk is still on its way may be hung, and holds nobody up.
                busy.update(() if ahead else writer.pacers)
                continue
            version, weights, _ = policies[writer.policy]
            seconds = min(feed.store.settings.lease_seconds for feed in feeds)
            seconds = max(seconds, writer.lease_seconds)
            lease = Lease(want.lanes, length, version, now, seconds, want.after_sequence)
            writer.leases.append(lease)
            for feed in feeds:
                feed.leases.append(lease)
            self.line.remove(writer)
            writer.want = None
            writer.peer.credit(length, version, None if version == writer.version_sent else weights)
            writer.version_sent = version

    def spend(self, writer: WriterSession, length: int, now: float) -> None:
        """Charges the chunk that was just answered."""
        for lease in writer.leases:
            if lease.after < writer.answered <= lease.until:
                lease.length -= length
                # A writer that is slow, not hung, earns longer leases, but only step by step.
                writer.lease_seconds = min(3 * (now - lease.granted_at), 2 * lease.seconds)
        self.revoke(writer, lambda lease: lease.length <= 0 or lease.until <= writer.answered)

    def revoke(self, writer: WriterSession, done: Callable[[Lease], bool]) -> None:
        for lease in [each for each in writer.leases if done(each)]:
            writer.leases.remove(lease)
            for name in writer.pacers:
                if lease in self._feeds[name].leases:
                    self._feeds[name].leases.remove(lease)

    def reclaim(self, now: float) -> None:
        """Stops counting on steps that are overdue, or that would be stale when they came."""
        for feed in self._feeds.values():
            fresh = [lease for lease in feed.leases if not feed.is_stale(lease.version)]
            feed.leases = [lease for lease in fresh if now < lease.granted_at + lease.seconds]
            feed.expired_leases += len(fresh) - len(feed.leases)
