"""Messages as they arrive, taken apart without copying their payloads."""

from typing import Any, NamedTuple, TypeAlias

from millpond_core.pieces import BUNDLE, DATA, PIECE
from millpond_core.proto import replay_pb2 as pb
from millpond_core.wire import MOST_BUNDLED

BUNDLED = pb.WriteRequest, pb.SampleRequest
_WORTH_WALKING = 1 << 15  # bytes

Received: TypeAlias = tuple[Any, memoryview | None]
"""A message, and the data of its piece if that was left where it arrived."""


def parsed(kind: Any, wire: bytes) -> list[Received]:
    """A message, or those of a bundle. Protobuf would copy each payload twice, so the usual forms
    are taken apart here; it gets the rest, and whatever is malformed.
    """
    view = memoryview(wire)
    fields = _fields(view, 0, len(view))
    if fields and fields[-1].number == PIECE and all(each.number != BUNDLE for each in fields):
        return [_without_data(kind, view, 0, len(view))]
    if fields and kind in BUNDLED and all(each.number == BUNDLE for each in fields):
        return [_without_data(kind, view, each.body, each.end) for each in fields]
    message = kind.FromString(wire)
    return [(each, None) for each in getattr(message, "bundle", None) or [message]]


class _Span(NamedTuple):
    number: int  # of a field that has a length; 0 for an integer
    start: int
    body: int
    end: int


def _without_data(kind: Any, view: memoryview, start: int, end: int) -> Received:
    if (outer := _fields(view, start, end)) and (piece := outer[-1]).number == PIECE:
        inner = _fields(view, piece.body, end)
        if inner and (data := inner[-1]).number == DATA:
            message = kind.FromString(view[start : piece.start])
            message.piece.SetInParent()
            message.piece.MergeFromString(view[piece.body : data.start])
            return message, view[data.body : end]
    return kind.FromString(view[start:end]), None


def _fields(view: memoryview, at: int, end: int) -> list[_Span]:
    """Empty unless the message is large, and is a few fields that have one-byte tags."""
    spans: list[_Span] = []
    if end - at < _WORTH_WALKING:
        return spans
    while at < end and len(spans) < MOST_BUNDLED:
        start, tag, value = at, view[at], 0
        if tag & 0x85 or tag < 8:  # a longer tag, another wire type, or field 0
            return []
        for size, byte in enumerate(view[at + 1 : min(at + 6, end)]):
            value |= (byte & 127) << 7 * size
            if byte < 128:
                break
        else:
            return []
        body = start + 2 + size
        at = body + value * (has_length := bool(tag & 2))
        spans.append(_Span((tag >> 3) * has_length, start, body, at))
    return spans if at == end else []
