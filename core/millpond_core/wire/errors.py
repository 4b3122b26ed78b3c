"""How an error travels, so that a client raises the type that the server did.

A call that fails ends with a gRPC status, the error's message as its details, and the error's
`code` in its trailing metadata. A chunk's refusal does not end its call, and is a message instead.
"""

from typing import Any, NamedTuple

import grpc

from millpond_core.errors import (
    ConfigError,
    MillpondError,
    PolicyTakenError,
    ServerFaultError,
    ServerUnavailableError,
)

CODE_KEY = "millpond-error"

MAX_MESSAGE_LENGTH = 2000
"""Details travel as a header, and gRPC drops headers of more than a few kilobytes."""

_BY_CODE = {kind.code: kind for kind in (ConfigError, PolicyTakenError, ServerFaultError)}
_NOT_WORTH_RETRYING = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNIMPLEMENTED,
    grpc.StatusCode.PERMISSION_DENIED,
)


class CallEnding(NamedTuple):
    """The arguments of gRPC's `abort`."""

    code: grpc.StatusCode
    details: str
    trailing_metadata: tuple[tuple[str, str], ...]


def encode_error(error: Exception) -> CallEnding:
    """Returns how a server ends a call that met this error."""
    if not isinstance(error, MillpondError):
        error = ServerFaultError(f"the replay server failed: {error!r}")
    if isinstance(error, ServerUnavailableError):
        status = grpc.StatusCode.UNAVAILABLE
    elif isinstance(error, ServerFaultError):
        status = grpc.StatusCode.INTERNAL
    else:
        status = grpc.StatusCode.INVALID_ARGUMENT
    return CallEnding(status, str(error)[:MAX_MESSAGE_LENGTH], ((CODE_KEY, error.code),))


def decode_error(error: grpc.RpcError, server: str) -> MillpondError:
    """Returns the error that a client raises for a failed call to the server at `server`.

    It is a `ServerUnavailableError` exactly if the call may be made again.
    """
    metadata: Any = error.trailing_metadata() or ()
    code = dict(metadata).get(CODE_KEY)
    if code in _BY_CODE:
        return _BY_CODE[code](error.details())
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return ConfigError(error.details())
    if error.code() in _NOT_WORTH_RETRYING:
        return MillpondError(error.details())
    # A connection that is cut can also end a call as INTERNAL or UNKNOWN.
    return ServerUnavailableError(f"lost the replay server at {server}: {error.details()}")
