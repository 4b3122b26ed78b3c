"""Where a server is, as HOST:PORT."""

import ipaddress
import socket
from collections.abc import Sequence
from typing import NamedTuple, Self

from millpond_core.errors import ConfigError

DEFAULT_PORT = 7420
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"


def split_addresses(given: str | Sequence[str]) -> list[str]:
    """Checks the address of a server, or those of its shards, as a list or with commas."""
    listed = [each.strip() for each in (given.split(",") if isinstance(given, str) else given)]
    if len({*map(Address.parse, listed)}) < max(len(listed), 1):
        raise ConfigError(f"give one address, or each shard's once, and not {given!r}")
    return listed


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int | None = DEFAULT_PORT) -> Self:
        """Reads HOST:PORT, or HOST alone if there is a `default_port`."""
        host, colon, port = text.rpartition(":")
        if not colon or text.endswith("]"):
            host, port = text, str(default_port)
        bare_ipv6 = ":" in host and not host.startswith("[")
        if not host or bare_ipv6 or not port.isdecimal() or int(port) > 65535:
            raise ConfigError(f'"{text}" is not HOST:PORT, such as {DEFAULT_ADDRESS} or [::1]:7420')
        return cls(host.strip("[]"), int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def check_free(self) -> Self:
        """Checks that a server could listen here, since gRPC would not say why it cannot.

        Returns this address, with a free port in place of port 0.
        """
        try:
            family, *_, where = socket.getaddrinfo(self.host, self.port)[0]
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(where)
                return self._replace(port=probe.getsockname()[1])
        except OSError as error:
            raise ConfigError(f"cannot listen on {self}: {error.strerror}") from None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
