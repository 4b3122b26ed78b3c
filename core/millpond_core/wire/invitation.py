"""How a client and its server find out that they can share memory, and get a `Link`.

The client listens on a Unix socket of a random name, and sends that name and a secret as metadata
of its call. A server that can reach the socket sends the secret there, with a new segment. It then
says so in the call's first metadata. A server on another machine finds no such socket.

The segment has no name, so no other user can open it, and it goes when its two ends do. It is
sealed against shrinking, since reading past its end would kill the reader.
"""

import logging
import os
import re
import secrets
import socket
import sys
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter, ValidationError

from millpond_core.errors import ConfigError
from millpond_core.system import memory_file
from millpond_core.wire.shared_memory import SEGMENT_BYTES, Link

METADATA_KEY = "millpond-shared-memory"
SWITCH_VARIABLE = "MILLPOND_SHARED_MEMORY"
FOLDER_VARIABLE = "MILLPOND_SOCKET_FOLDER"
VARIABLES = (SWITCH_VARIABLE, FOLDER_VARIABLE)

_TOKEN_BYTES = 16
_LAYOUT = 2  # Raise this with any change to a segment's layout. Ends that differ in it use gRPC.
_NAME_AND_SECRET = re.compile(rf"([0-9a-f]{{32}}) ([0-9a-f]{{32}}) {_LAYOUT}")

log = logging.getLogger("millpond")


def is_allowed() -> bool:
    """Says whether this process may share memory at all."""
    given = os.environ.get(SWITCH_VARIABLE) or "true"
    try:
        return TypeAdapter(bool).validate_python(given) and sys.platform == "linux"
    except ValidationError:
        raise ConfigError(f'{SWITCH_VARIABLE} is "true" or "false", not "{given}"') from None


class Invitation:
    """The client's side. As a context manager, it listens until the block ends.

    Attributes:
        metadata: What to add to the call's metadata. It is empty unless the invitation `is_wanted`,
            and a socket could be made.
    """

    def __init__(self, is_wanted: bool) -> None:
        self.metadata: tuple[tuple[str, str], ...] = ()
        self._secret = secrets.token_hex(_TOKEN_BYTES)
        self._cleanup = ExitStack()
        if is_wanted:
            try:
                self._listen(secrets.token_hex(_TOKEN_BYTES))
            except OSError as error:
                if folder := os.environ.get(FOLDER_VARIABLE):
                    _warn_once(folder, error.strerror or str(error))

    def take_link(self) -> Link:
        """Returns the link that the server says it has sent, or raises `OSError`."""
        while True:
            wire, _ = self._listener.accept()
            self._cleanup.enter_context(wire)
            wire.setblocking(False)
            # Any process can connect, but only the server knows the secret.
            with suppress(BlockingIOError, ConnectionError):
                secret, segments, *_ = socket.recv_fds(wire, len(self._secret), 1)
                for segment in segments:
                    self._cleanup.callback(os.close, segment)
                if segments and secrets.compare_digest(secret, self._secret.encode()):
                    return Link(wire.dup(), segments[0], is_server=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _listen(self, name: str) -> None:
        address = _address_of(name)
        self._listener = self._cleanup.enter_context(_new_socket())
        self._listener.bind(address)
        if not address.startswith("\0"):
            self._cleanup.callback(Path(address).unlink, missing_ok=True)
        self._listener.listen()
        self.metadata = ((METADATA_KEY, f"{name} {self._secret} {_LAYOUT}"),)


def accept(invitation: str) -> Link | None:
    """Answers an invitation. Returns None if the client is elsewhere, or no segment can be made."""
    if not (found := _NAME_AND_SECRET.fullmatch(invitation)):
        return None
    name, secret = found.groups()
    with suppress(OSError), ExitStack() as always, ExitStack() as on_failure:
        wire = on_failure.enter_context(_new_socket())
        wire.connect(_address_of(name))
        segment = memory_file.create("millpond")
        always.callback(os.close, segment)
        memory_file.fix_size(segment, SEGMENT_BYTES)
        link = Link(wire, segment, is_server=True)
        socket.send_fds(wire, [secret.encode()], [segment])
        on_failure.pop_all()
        return link
    return None


@cache
def _warn_once(folder: str, cause: str) -> None:
    log.warning(
        "using gRPC and not shared memory, since no socket can be made in %s (%s): "
        "set %s to a folder with a short path that this user can write to",
        folder,
        cause,
        FOLDER_VARIABLE,
    )


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _address_of(name: str) -> str:
    """With no folder the address is abstract: it has no file, and belongs to one network."""
    folder = os.environ.get(FOLDER_VARIABLE)
    return f"{folder}/millpond-{name}" if folder else f"\0millpond-{name}"
