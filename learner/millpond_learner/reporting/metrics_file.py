"""Writes metrics.jsonl, which has every update of a short run and ever fewer of a long one."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

from millpond_core.system.files import append_line
from millpond_core.system.run_folder import LATEST, METRICS

_RESOLUTION = 1000  # After N updates, one in every N // _RESOLUTION gets a line.
_LATEST_SECONDS = 0.5


class MetricsFile:
    """Appends the lines that are due, and keeps a recent one of the others in latest.json.

    Attributes:
        size: The bytes of the file, up to the end of its newest line.
    """

    def __init__(self, folder: Path) -> None:
        self.size = 0
        self._path = folder / METRICS
        self._latest = folder / LATEST
        self._written_updates = 0
        self._shown_at = -math.inf

    def go_back(self, size: int, updates: int) -> None:
        """Cuts off the lines that came after a checkpoint, given how things stood then."""
        found = self._path.stat().st_size if self._path.exists() else 0
        self.size, self._written_updates = min(found, size), updates
        if found > size:
            os.truncate(self._path, size)
        self._latest.unlink(missing_ok=True)

    def add(self, line: dict[str, Any]) -> None:
        """Takes the line of each update."""
        if line["updates"] - self._written_updates >= line["updates"] // _RESOLUTION:
            self._append(line)
        elif time.monotonic() > self._shown_at + _LATEST_SECONDS:
            self._shown_at = time.monotonic()
            self._latest.write_text(json.dumps(line) + "\n")

    def end_with(self, line: dict[str, Any]) -> None:
        """Writes the newest line if it was left out, so that the file ends where a save does."""
        if line.get("updates", 0) > self._written_updates:
            self._append(line)
        self._latest.unlink(missing_ok=True)

    def _append(self, line: dict[str, Any]) -> None:
        self.size = append_line(self._path, json.dumps(line))
        self._written_updates = line["updates"]
