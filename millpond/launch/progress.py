"""Reads the metrics.jsonl that a learner is writing."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_TAIL_BYTES = 1 << 16


def newest_line(metrics: Path) -> dict[str, Any] | None:
    """Returns the file's last whole line, or None.

    It reads from the end each time, because a learner that resumes makes the file shorter.
    """
    with suppress(OSError), metrics.open("rb") as file:
        file.seek(max(metrics.stat().st_size - _TAIL_BYTES, 0))
        for text in reversed(file.read().split(b"\n")[:-1]):
            with suppress(ValueError):  # A power cut can leave half a line, or a line of zeros.
                return dict(json.loads(text))
    return None


class NewLines:
    """Follows a metrics.jsonl, and gives once each line that is written after it is made."""

    def __init__(self, metrics: Path) -> None:
        self._path = metrics
        self._last = b""
        self._end = 0
        self._newest_version = 0
        for _ in self.take():
            pass

    def take(self) -> Iterator[dict[str, Any]]:
        """Yields the whole lines that have come since the last call."""
        seen_version = self._newest_version
        for text, may_be_old in self._new_texts():
            try:
                line = json.loads(text)
            except ValueError:
                continue
            # Versions never go back, and a learner's older weights come out under a new one.
            if not may_be_old or line["policy_version"] > seen_version:
                self._newest_version = line["policy_version"]
                yield line

    def _new_texts(self) -> Iterator[tuple[bytes, bool]]:
        """Yields each line that is unread, and whether the file is being read from its start."""
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._end - len(self._last))
            if was_cut := file.read(len(self._last)) != self._last:
                # A learner has gone back to its checkpoint, and cut the lines that came after it.
                self._last, self._end = b"", file.seek(0)
            while (text := file.readline()).endswith(b"\n"):
                self._last, self._end = text, file.tell()
                yield text, was_cut
