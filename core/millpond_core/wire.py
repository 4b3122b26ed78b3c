"""What both ends of a connection must agree on."""

# A silent peer is noticed within 12 s, but only with all of these together.
KEEPALIVE = {
    "grpc.keepalive_time_ms": 4_000,
    "grpc.keepalive_timeout_ms": 8_000,
    "grpc.http2.ping_timeout_ms": 8_000,
    "grpc.http2.max_pings_without_data": 0,
}

SERVER_FAULT = "the replay server failed"
"""Begins the details of a call that met a fault in the server, and is not to be made again."""

NAME_TAKEN = "has another publisher, which is still live"

MOST_BUNDLED = 64
"""Messages in one bundle."""
