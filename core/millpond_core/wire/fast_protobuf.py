"""Builds and parses the messages that carry payloads, without copying the payloads.

This module exists only for speed. The protobuf library copies a payload three times on its way into
a serialised message, and twice on its way out. So the few fields that surround a payload are
written and read here, and all else is left to the library. tests/core/test_transport.py holds both
directions to what the library does, for damaged messages too.
"""

from typing import Any, TypeAlias

from google.protobuf.message import Message

from millpond_core.proto import replay_pb2 as pb
from millpond_core.wire.messages import MAX_BUNDLED

Parts: TypeAlias = list[bytes | memoryview]
"""A serialised message, in parts that are not yet joined."""

Received: TypeAlias = tuple[Any, memoryview | None]
"""A message, and the data of its piece if that was left where it arrived."""

_Span: TypeAlias = tuple[int, int, int, int]
"""A field's number, the start of its tag, the start of its body, and its end.

An integer field is given the number 0.
"""

_DATA = pb.Piece.DATA_FIELD_NUMBER
_PIECE = pb.WriteRequest.PIECE_FIELD_NUMBER  # It has this number in every message that has it.
_BUNDLE = pb.WriteRequest.BUNDLE_FIELD_NUMBER  # So does this one.
BUNDLING_KINDS = (pb.WriteRequest, pb.SampleRequest)

# Protobuf's wire types: a field is an integer, or it is bytes that have their length before them.
_VARINT = 0
_LENGTH_DELIMITED = 2
_VARINT_SHIFTS = (0, 7, 14, 21, 28)  # Each byte of an integer holds seven more of its bits.

_SMALLEST_WALKED = 1 << 15  # Below this many bytes, the library's copies cost less than the walk.


def with_piece(head: Message | None, payload_size: int, data: Parts) -> Parts:
    """Serialises `head` with `piece = Piece(payload_size, data)`, or with no head that alone."""
    before = b"" if head is None else head.SerializeToString()
    size = pb.Piece(payload_size=payload_size).SerializeToString()
    return [before, *_field(_PIECE, [size, *_field(_DATA, data)])]


def bundle(messages: list[Parts]) -> Parts:
    """Serialises a request whose field `bundle` holds these messages."""
    return [part for message in messages for part in _field(_BUNDLE, message)]


def serialize(message: Message | Parts) -> bytes:
    """Returns the bytes that gRPC sends."""
    return b"".join(message) if isinstance(message, list) else message.SerializeToString()


def parse(kind: Any, serialized: bytes | memoryview) -> list[Received]:
    """Parses a message of the class `kind`, or if it is a bundle, the messages in it.

    Only the usual forms of a large message are taken apart here. The library gets all others, and
    so it is the library that refuses a malformed one.
    """
    view = memoryview(serialized)
    fields = _walk(view, 0, len(view))
    if fields:
        numbers = [number for number, *_ in fields]
        if numbers[-1] == _PIECE and _BUNDLE not in numbers:
            return [_parse_around_data(kind, view, 0, len(view))]
        if kind in BUNDLING_KINDS and set(numbers) == {_BUNDLE}:
            return [_parse_around_data(kind, view, body, end) for _, _, body, end in fields]
    message = kind.FromString(serialized)
    bundled = message.bundle if kind in BUNDLING_KINDS else ()
    return [(each, None) for each in bundled or [message]]


def _field(number: int, parts: Parts) -> Parts:
    """Puts a tag and a length before `parts`. A field number below 16 has a tag of one byte."""
    prefix = [number << 3 | _LENGTH_DELIMITED]
    size = sum(map(len, parts))
    while size > 127:
        prefix.append(size & 127 | 128)
        size >>= 7
    return [bytes([*prefix, size]), *parts]


def _parse_around_data(kind: Any, view: memoryview, start: int, end: int) -> Received:
    """Parses one message. If it ends with the data of its piece, that stays where it is."""
    number, piece_start, piece_body, _ = _last(_walk(view, start, end))
    if number == _PIECE:
        number, data_start, data_body, _ = _last(_walk(view, piece_body, end))
        if number == _DATA:
            message = kind.FromString(view[start:piece_start])
            piece = message.piece
            piece.SetInParent()
            piece.MergeFromString(view[piece_body:data_start])
            return message, view[data_body:end]
    return kind.FromString(view[start:end]), None


def _last(spans: list[_Span]) -> _Span:
    return spans[-1] if spans else (0, 0, 0, 0)


def _walk(view: memoryview, start: int, end: int) -> list[_Span]:
    """Lists a message's fields, or nothing unless it is large and has a few simple fields."""
    if end - start < _SMALLEST_WALKED:
        return []
    spans: list[_Span] = []
    while start < end and len(spans) < MAX_BUNDLED:
        number, wire_type = divmod(view[start], 8)
        if not 1 <= number <= 15 or wire_type not in (_VARINT, _LENGTH_DELIMITED):
            return []
        value = 0
        body = start + 1
        for shift in _VARINT_SHIFTS:
            if body == end:
                return []
            byte = view[body]
            body += 1
            value |= (byte & 127) << shift
            if byte < 128:
                break
        else:
            return []
        is_integer = wire_type == _VARINT
        field_end = body if is_integer else body + value
        spans.append((0 if is_integer else number, start, body, field_end))
        start = field_end
    return spans if start == end else []
