"""What both ends of a connection must agree on, and the small messages as plain data."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import Message

from millpond_core.errors import ConfigError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.run_info import Environment, RunInfo

SERVICE = pb.DESCRIPTOR.services_by_name["Replay"]

SAMPLE_PROTOCOL = 2
"""Both ends of a Sample call must have the same number. The first protocol sent none."""

KEEPALIVE = {
    "grpc.keepalive_time_ms": 4_000,
    "grpc.keepalive_timeout_ms": 8_000,
    "grpc.http2.ping_timeout_ms": 8_000,
    "grpc.http2.max_pings_without_data": 0,
}
"""A silent peer is noticed within 12 s, but only with all of these options together."""

MAX_BUNDLED = 64
"""The most messages that one bundle may hold."""


def check_protocol(client: int, server: int) -> None:
    """Raises `ConfigError`, with the side to upgrade, if the two ends of a Sample call differ."""
    if client != server:
        raise ConfigError(
            f"this client samples by protocol {client or 1}, and its server by {server or 1}: "
            f"upgrade the {'client' if client < server else 'server'}, so that both have one "
            "version of Millpond"
        )


def response_kind(method: str) -> Any:
    """Returns the class of a method's responses."""
    return getattr(pb, SERVICE.methods_by_name[method].output_type.name)


def run_to_message(run: RunInfo) -> pb.Run:
    return pb.Run(
        settings=run.settings,
        fingerprint=run.fingerprint,
        spaces=run.spaces,
        environment=None if run.environment is None else run.environment.model_dump(),
        finished=run.finished,
    )


def run_from_message(message: pb.Run) -> RunInfo:
    environment = None
    if message.HasField("environment"):
        environment = Environment(**message_to_dict(message.environment))
    return RunInfo(
        settings=message.settings,
        fingerprint=message.fingerprint,
        spaces=message.spaces,
        environment=environment,
        finished=message.finished,
    )


def status_to_dict(message: pb.Status) -> dict[str, Any]:
    """Returns a status as plain data, which has `recent_episodes` only if they were asked for."""
    status = message_to_dict(message)
    if status["recent_episodes"] is None:
        del status["recent_episodes"]
    return status


def message_to_dict(message: Message) -> dict[str, Any]:
    """Returns a message as plain data. Unlike protobuf's JSON, 64-bit counts stay numbers."""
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
    return message_to_dict(value) if isinstance(value, Message) else value
