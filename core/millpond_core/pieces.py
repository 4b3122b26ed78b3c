"""Payloads of any size, as messages small enough for gRPC to move at full speed."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
from google.protobuf.message import Message

from millpond_core.errors import MillpondError
from millpond_core.limits import check_size
from millpond_core.proto import replay_pb2 as pb

PIECE_BYTES = 1 << 20

Carrier = TypeVar(
    "Carrier",
    pb.WriteRequest,
    pb.WriteResponse,
    pb.SampleResponse,
    pb.PublishRequest,
    pb.WatchPolicyResponse,
)


Parts: TypeAlias = list[bytes | memoryview]
"""A serialised message, not yet joined. Through protobuf a payload would be copied three times."""
DATA, BUNDLE, PIECE = 2, 14, 15  # the fields' numbers


def split(head: Carrier, payload: bytes) -> Iterator[Parts]:
    """`head` with the first piece of `payload`, then a message for each further piece."""
    before: bytes = head.SerializeToString()
    size: bytes = pb.Piece(payload_size=len(payload)).SerializeToString()
    for start in range(0, len(payload) or 1, PIECE_BYTES):
        data: Parts = _field(DATA, [memoryview(payload)[start : start + PIECE_BYTES]])
        yield [before, *_field(PIECE, [size, *data])]
        before = size = b""


def bundle(messages: list[Parts]) -> Parts:
    return [part for message in messages for part in _field(BUNDLE, message)]


def serialized(message: Message | Parts) -> bytes:
    return b"".join(message) if isinstance(message, list) else message.SerializeToString()


def _field(number: int, parts: Parts) -> Parts:
    prefix, size = [number << 3 | 2], sum(map(len, parts))
    while size > 127:
        prefix.append(size & 127 | 128)
        size >>= 7
    return [bytes([*prefix, size]), *parts]


class Joiner(Generic[Carrier]):
    """Undoes `split`. Messages with no piece pass straight through, with an empty payload."""

    def __init__(self, check: Callable[[int], None] = check_size, writable: bool = True) -> None:
        self._writable: bool = writable
        self._check: Callable[[int], None] = check
        self._head: Carrier | None = None
        self._payload = _NOTHING
        self._filled = 0

    def feed(
        self, message: Carrier, data: bytes | memoryview | None = None
    ) -> tuple[Carrier, npt.NDArray[np.uint8]] | None:
        """A head and its payload, once that is whole."""
        if not message.HasField("piece"):
            return message, _NOTHING
        data = message.piece.data if data is None else data
        if self._head is None:
            self._check(message.piece.payload_size)
            if len(data) == message.piece.payload_size and not self._writable:
                return message, np.frombuffer(data, np.uint8)
            self._head, self._filled = message, 0
            self._payload = np.empty(message.piece.payload_size, np.uint8)
        elif message.piece.payload_size:
            raise MillpondError("a payload began before the last one was whole")
        end = self._filled + len(data)
        if end > len(self._payload):
            raise MillpondError(f"a payload is longer than its stated {len(self._payload)} bytes")
        self._payload[self._filled : end] = np.frombuffer(data, np.uint8)
        self._filled = end
        if end < len(self._payload):
            return None
        whole = self._head, self._payload
        self._head, self._payload = None, _NOTHING
        return whole


_NOTHING = np.empty(0, np.uint8)
