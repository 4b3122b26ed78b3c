"""The queue of one call's requests."""

import threading
from collections import deque
from collections.abc import Iterator

from google.protobuf.message import Message

from millpond_core.wire.fast_protobuf import Parts, bundle
from millpond_core.wire.shared_memory import FIRST_PAUSE, LONGEST_PAUSE, Link, LinkClosedError

_BUNDLE_BYTES = 2 << 20  # With one more piece, a bundle is still under the 4 MiB that gRPC takes.
_LINGER_SECONDS = 0.005
_HALF_CLOSE: Parts = []  # On a link, an empty message says that no more will come.


class Outgoing:
    """gRPC iterates over these requests on a thread of its own. No other method waits.

    The cost of sending is mostly by the message, so all that are waiting leave as one bundle.
    Over a link they leave at once, on the caller's thread, if it has room.

    Args:
        largest_bundle: The most messages that may leave as one.
        awaits_route: Whether all but the first message must wait until `route` has been called.

    Attributes:
        urgent_bytes: The size of the messages that `put_first` has queued.
    """

    def __init__(self, largest_bundle: int, awaits_route: bool = False) -> None:
        self.urgent_bytes = 0
        self._largest_bundle = largest_bundle
        self._urgent: deque[bytes] = deque()
        self._bulk: deque[Iterator[Parts]] = deque()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._is_open = True
        self._expects_lingering = False
        self._is_lingering = False  # gRPC's thread will look again soon, without being woken.
        self._taken = 0
        self._awaits_route = awaits_route
        self._link: Link | None = None
        self._did_not_fit: Parts | None = None  # It has left the queues, but is not yet sent.

    def route(self, link: Link | None) -> None:
        """Has the remaining messages go over this link, or with None over gRPC."""
        with self._lock:
            self._awaits_route = False
            self._link = link
            self._changed.notify()

    def put_first(self, message: Message, may_linger: bool = False) -> None:
        """Queues a small message, ahead of any that `put` has queued.

        Over gRPC, one that `may_linger` can wait a few milliseconds to leave with the next.
        """
        serialized = message.SerializeToString()
        with self._lock:
            self._urgent.append(serialized)
            self.urgent_bytes += len(serialized)
            self._expects_lingering |= may_linger
            if not (may_linger and self._is_lingering):
                self.flush()

    def put(self, messages: Iterator[Parts], flush: bool) -> None:
        with self._lock:
            if self._is_open:  # Otherwise they would pile up for as long as the server is away.
                self._bulk.append(messages)
            if flush:
                self.flush()

    def flush(self) -> None:
        """Lets the queued messages leave."""
        with self._lock:
            if not (self._link and self._is_open and self._send_what_fits(self._link)):
                self._changed.notify()

    def end(self, discard: bool = False) -> None:
        """Ends the requests, after those that are queued unless `discard` is set."""
        with self._lock:
            self._is_open = False
            if discard:
                self._awaits_route = False
                self._link = None
                self._urgent.clear()
                self.urgent_bytes = 0
                self._bulk.clear()
            self._changed.notify()

    def __iter__(self) -> Iterator[Parts]:
        while True:
            with self._lock:
                if self._expects_lingering and not self._has_work():
                    self._is_lingering = True
                    self._changed.wait(_LINGER_SECONDS)
                    self._is_lingering = False
                self._changed.wait_for(self._has_work)
                if self._link:
                    return self._serve_link()
                if not (self._urgent or self._bulk):
                    return None
                message = self._take()
            if message:
                yield message

    def _has_work(self) -> object:
        if self._taken and self._awaits_route:
            return False
        return self._link or self._urgent or self._bulk or not self._is_open

    # The caller of each of the following holds the lock.

    def _serve_link(self) -> None:
        """Sends what found no room at first, and at the end half-closes the link."""
        pause = FIRST_PAUSE
        while link := self._link:
            taken = self._taken
            if not self._send_what_fits(link):
                pause = FIRST_PAUSE if self._taken > taken else min(2 * pause, LONGEST_PAUSE)
                self._changed.wait(pause)
            elif self._is_open:
                self._changed.wait()
            else:
                self._did_not_fit = _HALF_CLOSE
                if self._send_what_fits(link):
                    return

    def _send_what_fits(self, link: Link) -> bool:
        """Says whether nothing is left to send."""
        try:
            while self._did_not_fit is not None or self._urgent or self._bulk:
                if self._did_not_fit is None:
                    self._did_not_fit = self._take() or None
                elif link.try_send(self._did_not_fit):
                    self._did_not_fit = None
                else:
                    return False
        except LinkClosedError:
            self.end(discard=True)
        except BaseException:
            # A message may be lost. A new call sends again whatever had no answer.
            link.cut()
            raise
        return True

    def _take(self) -> Parts:
        """Returns the next message or bundle, which is empty if there turns out to be none."""
        # The first message, `open`, goes alone. Then bundles grow by degrees: one that is cut is
        # lost whole, so a connection that keeps breaking might never carry a backlog as one.
        most = min(max(self._taken, 1), self._largest_bundle)
        messages: list[Parts] = []
        size = 0
        while (self._urgent or self._bulk) and len(messages) < most and size < _BUNDLE_BYTES:
            if self._urgent:
                self.urgent_bytes -= len(self._urgent[0])
                messages.append([self._urgent.popleft()])
            elif message := next(self._bulk[0], None):
                messages.append(message)
            else:
                self._bulk.popleft()
                continue
            size += sum(map(len, messages[-1]))
        self._taken += len(messages)
        return messages[0] if len(messages) == 1 else bundle(messages)
