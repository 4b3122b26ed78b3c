"""The HTTP endpoint that Prometheus scrapes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, start_http_server

from millpond_core.errors import ConfigError
from millpond_core.system.address import Address

log = logging.getLogger("millpond")


@contextmanager
def serve_metrics(registry: CollectorRegistry, address: str | None) -> Iterator[str | None]:
    """Serves `registry` at `address`, if there is one, and yields the address bound."""
    if address is None:
        yield None
        return
    host, port = Address.parse(address, default_port=None)
    try:
        server, thread = start_http_server(port, host, registry)
    except OSError as error:
        raise ConfigError(f"cannot serve metrics on {address}: {error.strerror}") from None
    bound = str(Address(host, server.server_port))
    log.info("metrics at http://%s/metrics", bound)
    try:
        yield bound
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
