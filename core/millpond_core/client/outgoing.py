"""The messages for one call. gRPC's cost is mostly by the message, so those that wait go as one."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from millpond_core.pieces import PIECE_BYTES
from millpond_core.wire import MOST_BUNDLED

_BUNDLE_TAG = 14 << 3 | 2  # field 14, with a length


class Outgoing:
    """Iterates over serialised requests."""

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

    def __iter__(self) -> Iterator[bytes]:
        most = 1  # the first goes alone
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.urgent or self.bulk or not self._open)
                if not (self.urgent or self.bulk):
                    return
                messages = self._take(most)
            if messages:
                yield messages[0] if len(messages) == 1 else _bundle(messages)
            most = self._most

    def _take(self, most: int) -> list[bytes]:
        messages, size = list[bytes](), 0
        while (self.urgent or self.bulk) and len(messages) < most and size < PIECE_BYTES * 3 // 4:
            message = self.urgent.popleft() if self.urgent else next(self.bulk[0], None)
            if message is None:
                self.bulk.popleft()
            else:
                messages.append(message.SerializeToString())
                size += len(messages[-1])
        return messages


def _bundle(messages: list[bytes]) -> bytes:
    """Written out here, because protobuf would copy each payload twice more."""
    parts = []
    for message in messages:
        prefix, size = bytearray([_BUNDLE_TAG]), len(message)
        while size > 127:
            prefix.append(size & 127 | 128)
            size >>= 7
        parts += [bytes([*prefix, size]), message]
    return b"".join(parts)
