"""A run's progress, read from the metrics.jsonl that its learner is writing."""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from millpond_core.run_folder import describe

PLAIN_SECONDS = 2.0
_TAIL_BYTES = 1 << 16


def newest_line(metrics: Path) -> dict[str, Any] | None:
    """It reads from the end, because a learner that resumes cuts the file back."""
    with suppress(OSError, ValueError, IndexError), metrics.open("rb") as file:
        file.seek(max(metrics.stat().st_size - _TAIL_BYTES, 0))
        return dict(json.loads(file.read().split(b"\n")[-2]))
    return None


class ProgressView:
    """One live line on a terminal; elsewhere, a plain line every few seconds."""

    def __init__(self, metrics: Path, total_steps: int) -> None:
        self._path, self._seen = metrics, newest_line(metrics)
        self._unprinted: dict[str, Any] | None = None
        self._printed_at = 0.0
        self._bar: Progress | None = None
        if sys.stdout.isatty():
            text = TextColumn("{task.description}", table_column=Column(no_wrap=True))
            console = Console(width=Console().width - 3)  # or an echoed ^C would wrap the line
            self._bar = Progress(
                text, BarColumn(None), TimeElapsedColumn(), console=console, auto_refresh=False
            )
            self._task = self._bar.add_task("starting the services", total=total_steps)

    def refresh(self, last: bool = False) -> None:
        newest = newest_line(self._path)
        line, self._seen = None if newest == self._seen else newest, newest
        if self._bar:
            if line:
                self._bar.update(
                    self._task, description=describe(line), completed=line["env_steps"]
                )
            self._bar.refresh()
            return
        self._unprinted = line or self._unprinted
        if self._unprinted and (last or time.monotonic() - self._printed_at >= PLAIN_SECONDS):
            print(describe(self._unprinted), flush=True)
            self._unprinted, self._printed_at = None, time.monotonic()

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.refresh(last=True)
        finally:
            if self._bar:
                self._bar.stop()
