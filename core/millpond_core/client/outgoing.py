"""The messages for one call. gRPC's cost is mostly by the message, so those that wait go as one."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from millpond_core.pieces import Parts, bundle
from millpond_core.wire import MOST_BUNDLED

_BUNDLE_BYTES = 2 << 20  # with one more piece, still under the 4 MiB that gRPC takes


class Outgoing:
    """Iterates over requests."""

    def __init__(self, bundles: bool) -> None:
        self.urgent: deque[Any] = deque()
        self.bulk: deque[Iterator[Any]] = deque()
        self.changed = threading.Condition()
        self._open, self._most = True, MOST_BUNDLED if bundles else 1

    def end(self, discard: bool = False) -> None:
        with self.changed:
            self._open = False
            if discard:
                self.urgent.clear()
                self.bulk.clear()
            self.changed.notify()

    def __iter__(self) -> Iterator[Parts]:
        # `open` goes alone. Then bundles grow by degrees, since one that is cut is lost whole, and
        # a link that keeps breaking might never carry a backlog as one.
        sent = 0
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.urgent or self.bulk or not self._open)
                if not (self.urgent or self.bulk):
                    return
                messages = self._take(min(max(sent, 1), self._most))
            if messages:
                yield messages[0] if len(messages) == 1 else bundle(messages)
            sent += len(messages)

    def _take(self, most: int) -> list[Parts]:
        messages, size = list[Parts](), 0
        while (self.urgent or self.bulk) and len(messages) < most and size < _BUNDLE_BYTES:
            message = self.urgent.popleft() if self.urgent else next(self.bulk[0], None)
            if message is None:
                self.bulk.popleft()
            else:
                messages.append(
                    message if isinstance(message, list) else [message.SerializeToString()]
                )
                size += sum(map(len, messages[-1]))
        return messages
