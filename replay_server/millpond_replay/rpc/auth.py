"""The token check on every call but health."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc


class RequireToken(grpc.aio.ServerInterceptor):
    """Refuses a call that lacks the token. The comparison takes constant time."""

    def __init__(self) -> None:
        self.token = ""  # It is set before the server starts, but after it has bound its port.

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        allowed = hmac.compare_digest(str(given).encode(), f"Bearer {self.token}".encode())
        if allowed or handler_call_details.method.startswith("/grpc.health.v1.Health/"):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: object, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        "the server refused the token: it is missing or wrong (MILLPOND_TOKEN, --token-file). A "
        "server that was given none has made one, in ~/.millpond/tokens of its user and machine",
    )
