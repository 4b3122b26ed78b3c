"""The token that a server makes when it is given none, and the file in which its clients find it.

A server on loopback makes a new one for its port, which only its own user can read. Services that
do not share a machine's loopback, as containers do not, can share a file instead.
"""

import os
import secrets
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from millpond_core.errors import ConfigError
from millpond_core.system.address import Address

SHARED_FILE_VARIABLE = "MILLPOND_SHARED_TOKEN_FILE"

_USUAL_LOOPBACKS = ("127.0.0.1", "localhost", "::1")


def is_possible(address: Address) -> bool:
    """Tells whether the clients of a server at this address would find a token that it made."""
    return address.is_loopback or bool(os.environ.get(SHARED_FILE_VARIABLE))


def read(address: Address) -> str | None:
    """Returns the token that the server at this address has made, if this user can read it."""
    if is_possible(address):
        with suppress(OSError, ValueError):
            return _file_of(address).read_text("ascii").strip()
    return None


@contextmanager
def making(address: Address) -> Iterator[str]:
    """Yields the token of a server that has bound this address.

    Raises:
        ConfigError: Its file cannot be written.
    """
    path, token = _file_of(address), secrets.token_hex(32)
    if os.environ.get(SHARED_FILE_VARIABLE):
        # The first server to come makes it, and it stays for the other shards and for restarts.
        _write(path, token, os.link)
        if not (shared := read(address)):
            raise ConfigError(f"{path} holds no token that can be read: delete it")
        yield shared
        return
    _write(path, token, os.replace)
    try:
        yield token
    finally:
        if read(address) == token:  # Another server may have the port by now.
            path.unlink(missing_ok=True)


def _file_of(address: Address) -> Path:
    if shared := os.environ.get(SHARED_FILE_VARIABLE):
        return Path(shared)
    # The machines of a cluster often share their home folders.
    host = "" if address.host in _USUAL_LOOPBACKS else f"-{address.host}"
    name = f"{socket.gethostname()}{host}-{address.port}"
    return Path(os.path.expanduser("~"), ".millpond", "tokens", name)  # noqa: PTH111


def _write(path: Path, token: str, move: Callable[[str, Path], None]) -> None:
    """Has `move` put a whole file, which only this user can read, at `path`."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
        try:
            with os.fdopen(descriptor, "w") as file:
                file.write(token)
            with suppress(FileExistsError):
                move(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(
            f"cannot write this server's token to {path} ({error.strerror}): give it a token "
            "(MILLPOND_TOKEN, or --token-file), or allow anyone with --insecure"
        ) from None
