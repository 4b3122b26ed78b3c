"""Brings the warnings and the activities of `train`'s services to the person who started it.

They travel through a socket and not through a file, since the warning may be that the disk is full.
"""

import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from millpond_core.system import activity
from millpond_core.system.files import append_line

log = logging.getLogger("millpond")

_FILE = "warnings.log"
_LONGEST_BYTES = 8192
# A message starts with one of these.
_WARNING = "W"
_ACTIVITY = "A"


class _Sender(logging.Handler):
    def __init__(self, service: str, descriptor: int) -> None:
        super().__init__(logging.WARNING)
        self._service = service
        self._socket = socket.socket(fileno=descriptor)

    def emit(self, record: logging.LogRecord) -> None:
        first_line, _, _ = record.getMessage().partition("\n")
        self.send(_WARNING, first_line)

    def send(self, kind: str, words: str) -> None:
        text = f"{kind}{self._service}: {words}".encode(errors="replace")
        with suppress(OSError):  # A service neither waits for `train`, nor fails with it.
            self._socket.send(text[:_LONGEST_BYTES], socket.MSG_DONTWAIT)


def connect(service: str, descriptor: int) -> None:
    """Has this process send its warnings and activities to a `Relay`, through its `inlet`."""
    sender = _Sender(service, descriptor)
    log.addHandler(sender)
    activity.listeners.append(lambda words: sender.send(_ACTIVITY, words))


class Relay:
    """Logs each different warning of the services once, and keeps them all in a file.

    Args:
        logs: The folder for that file.
        on_activity: Is given a service's name, and what that is doing or waiting for.

    Attributes:
        inlet: The socket that the services inherit.
    """

    def __init__(self, logs: Path, on_activity: Callable[[str, str], None]) -> None:
        self._on_activity = on_activity
        self._file = logs / _FILE
        self._outlet, self.inlet = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._outlet.setblocking(False)
        self._seen: set[str] = set()
        with suppress(OSError):
            self._file.touch()

    def pass_on(self) -> None:
        """Logs those that have come since the last call."""
        with suppress(BlockingIOError):
            while True:
                text = self._outlet.recv(_LONGEST_BYTES).decode(errors="replace")
                kind, line = text[0], text[1:]
                service, _, message = line.partition(": ")
                if kind == _ACTIVITY:
                    self._on_activity(service, message)
                    continue
                with suppress(OSError):
                    append_line(self._file, line)
                if message not in self._seen:
                    self._seen.add(message)
                    log.warning("warning from %s: %s", service, message)

    def close(self) -> None:
        """Logs the last of them."""
        self.pass_on()
        self._outlet.close()
        self.inlet.close()
