"""Brings the warnings of `train`'s services to the person who started it.

They travel through a socket and not through a file, since the warning may be that the disk is full.
"""

import logging
import socket
from contextlib import suppress
from pathlib import Path

from millpond_core.system.files import append_line

log = logging.getLogger("millpond")

_FILE = "warnings.log"
_LONGEST_BYTES = 8192


class _Sender(logging.Handler):
    def __init__(self, service: str, descriptor: int) -> None:
        super().__init__(logging.WARNING)
        self._service = service
        self._socket = socket.socket(fileno=descriptor)

    def emit(self, record: logging.LogRecord) -> None:
        first_line, _, _ = record.getMessage().partition("\n")
        text = f"{self._service}: {first_line}".encode(errors="replace")
        with suppress(OSError):  # A service neither waits for `train`, nor fails with it.
            self._socket.send(text[:_LONGEST_BYTES], socket.MSG_DONTWAIT)


def copy_warnings(service: str, descriptor: int) -> None:
    """Has this process also send its warnings to a `Relay`, through that one's `inlet`."""
    log.addHandler(_Sender(service, descriptor))


class Relay:
    """Logs each different warning of the services once, and keeps them all in a file.

    Attributes:
        inlet: The socket that the services inherit.
    """

    def __init__(self, logs: Path) -> None:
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
                line = self._outlet.recv(_LONGEST_BYTES).decode(errors="replace")
                with suppress(OSError):
                    append_line(self._file, line)
                service, _, message = line.partition(": ")
                if message not in self._seen:
                    self._seen.add(message)
                    log.warning("warning from %s: %s", service, message)

    def close(self) -> None:
        """Logs the last of them."""
        self.pass_on()
        self._outlet.close()
        self.inlet.close()
