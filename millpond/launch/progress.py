"""A run's progress, read from the metrics.jsonl that its learner is writing."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from millpond_core.system.run_folder import describe, describe_more

PLAIN_SECONDS = 2.0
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


def seconds_left(line: dict[str, Any], total_steps: int) -> float | None:
    """Returns how long the rest of the steps will take at the rate so far, if that is known."""
    rate = line["steps_per_second"]
    return max(total_steps - line["env_steps"], 0) / rate if rate else None


class ProgressView:
    """Shows a bar and two live lines on a terminal, and elsewhere a line every few seconds."""

    def __init__(self, metrics: Path, total_steps: int) -> None:
        self._path = metrics
        self._total_steps = total_steps
        self._seen = newest_line(metrics)
        self._unprinted: dict[str, Any] | None = None
        self._printed_at = 0.0
        self._live: Live | None = None
        if sys.stdout.isatty():
            console = Console(width=Console().width - 3)  # An echoed ^C must not wrap the line.
            self._live = Live("starting the services", console=console, auto_refresh=False)

    def refresh(self, last: bool = False) -> None:
        newest = newest_line(self._path)
        line = None if newest == self._seen else newest
        self._seen = newest
        if self._live:
            if line:
                self._live.update(self._panel(line), refresh=True)
            return
        self._unprinted = line or self._unprinted
        if self._unprinted and (last or time.monotonic() - self._printed_at >= PLAIN_SECONDS):
            line = self._unprinted
            print(describe(line), describe_more(line), self._outlook(line), sep="  ", flush=True)
            self._unprinted = None
            self._printed_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.refresh(last=True)
        finally:
            if self._live:
                self._live.stop()

    def _panel(self, line: dict[str, Any]) -> Group:
        top = Table.grid(padding=(0, 2))
        top.add_row(ProgressBar(self._total_steps, line["env_steps"], 24), self._outlook(line))
        return Group(top, *(Text(each(line), no_wrap=True) for each in (describe, describe_more)))

    def _outlook(self, line: dict[str, Any]) -> str:
        done = f"{min(line['env_steps'] / self._total_steps, 1):.0%} of {self._total_steps:,}"
        left = seconds_left(line, self._total_steps)
        return done if left is None else f"{done}, {timedelta(seconds=round(left))} left"
