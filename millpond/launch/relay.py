"""Brings the warnings of `train`'s services out of their logs, to the person who started it."""

import logging
from pathlib import Path

log = logging.getLogger("millpond")

_FILE = "warnings.log"


class _FirstLine(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        first_line, _, _ = record.getMessage().partition("\n")
        return f"{self._service}: {first_line}"


def copy_warnings(service: str, logs: Path) -> None:
    """Has this process also append its warnings to the file that a `Relay` reads."""
    handler = logging.FileHandler(logs / _FILE, encoding="utf-8", errors="replace")
    handler.setLevel(logging.WARNING)
    handler.setFormatter(_FirstLine(service))
    log.addHandler(handler)


class Relay:
    """Logs each different warning that the services give from now on, once."""

    def __init__(self, logs: Path) -> None:
        # The file stays open, so that it can still be read if the run's folder is moved.
        self._file = (logs / _FILE).open("a+b")
        self._read_bytes = self._file.tell()
        self._seen: set[str] = set()

    def pass_on(self) -> None:
        """Logs those that have come since the last call."""
        self._file.seek(self._read_bytes)
        while (line := self._file.readline()).endswith(b"\n"):
            self._read_bytes += len(line)
            service, _, message = line.decode(errors="replace").rstrip().partition(": ")
            if message not in self._seen:
                self._seen.add(message)
                log.warning("warning from %s: %s", service, message)

    def close(self) -> None:
        """Logs the last of them."""
        self.pass_on()
        self._file.close()
