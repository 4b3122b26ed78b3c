"""How a payload travels: in pieces, inside messages small enough for gRPC to move at full speed.

This is the only module that knows so. A sender calls `frame`, and a receiver passes each message to
an `Assembler`. The messages are the same over gRPC and over a link through shared memory.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import Message

from millpond_core.data.arrays import Array
from millpond_core.errors import MillpondError
from millpond_core.system.limits import check_size
from millpond_core.wire.codec import Payload
from millpond_core.wire.fast_protobuf import Parts, with_piece

PIECE_BYTES = 1 << 20

Staged: TypeAlias = bytes | memoryview
"""A payload that is ready to leave, and that can be sent any number of times."""

NO_PAYLOAD = np.empty(0, np.uint8)


def frame(head: Message, payload: Staged | Payload) -> Iterator[Parts]:
    """Yields `head` with the first piece of `payload`, and then a message for each other piece."""
    parts: Parts = payload.parts if isinstance(payload, Payload) else [payload]
    first, *others = [parts] if len(payload) <= PIECE_BYTES else _pieces(parts)
    yield with_piece(head, len(payload), first)
    for piece in others:
        yield with_piece(None, 0, piece)


def _pieces(parts: Parts) -> list[Parts]:
    """Cuts and groups buffers into pieces, without copying them."""
    pieces: list[Parts] = []
    room = 0
    for part in parts:
        rest = memoryview(part)
        while rest:
            if not room:
                pieces.append([])
                room = PIECE_BYTES
            taken, rest = rest[:room], rest[room:]
            pieces[-1].append(taken)
            room -= len(taken)
    return pieces


class Assembler:
    """Undoes `frame`, for the messages of one call.

    Args:
        check: Is called with each payload's size, before any memory is taken, and may raise.
        writable: Whether payloads must be writable. If not, one of a single piece is not copied.
    """

    def __init__(self, check: Callable[[int], None] = check_size, writable: bool = True) -> None:
        self._check = check
        self._writable = writable
        self._head: Any = None
        self._payload = NO_PAYLOAD
        self._filled = 0

    @property
    def is_midway(self) -> bool:
        """Whether a payload has begun, and is not yet whole."""
        return self._head is not None

    def feed(self, message: Any, data: Staged | None = None) -> tuple[Any, Array] | None:
        """Takes the next message, with its piece's `data` if that was parsed apart from it.

        Returns a head and its payload once that is whole, and otherwise None. A message with no
        piece is returned at once, with an empty payload.
        """
        if not (hasattr(message, "piece") and message.HasField("piece")):
            return message, NO_PAYLOAD
        data = message.piece.data if data is None else data
        size = message.piece.payload_size
        if self._head is None:
            self._check(size)
            if len(data) == size and not self._writable:
                return message, np.frombuffer(data, np.uint8)
            self._head = message
            self._payload = np.empty(size, np.uint8)
            self._filled = 0
        elif size:
            raise MillpondError("a payload began before the last one was whole")
        end = self._filled + len(data)
        if end > len(self._payload):
            raise MillpondError(f"a payload is longer than its stated {len(self._payload)} bytes")
        self._payload[self._filled : end] = np.frombuffer(data, np.uint8)
        self._filled = end
        if end < len(self._payload):
            return None
        whole = self._head, self._payload
        self._head = None
        self._payload = NO_PAYLOAD
        return whole
