"""The server's status as plain data."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import Message


def status_to_dict(message: Message) -> dict[str, Any]:
    """Unlike protobuf's JSON mapping, this keeps 64-bit counts as numbers."""
    return {
        field.name: None
        if field.has_presence and not message.HasField(field.name)
        else _plain(getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(value[key]) for key in sorted(value)}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return status_to_dict(value) if isinstance(value, Message) else value
