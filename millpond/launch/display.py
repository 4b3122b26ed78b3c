"""Shows how a run is getting on, or what it is waiting for."""

import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from millpond.launch.progress import newest_line
from millpond.launch.waits import SERVER_NAME, THIS_PROCESS
from millpond_core.errors import escaped
from millpond_core.system.run_folder import LATEST, METRICS, describe, describe_more

PLAIN_SECONDS = 2.0
STALL_SECONDS = 60.0
_PATIENCE_SECONDS = 2.0  # A run that has had no update for this long shows what it waits for.
_LONGEST_TICK_SECONDS = 1.0  # Time in which the display did not run, as under pdb, is no stall.
_STARTING = "starting the services"


class Display:
    """Keeps a few lines up to date in a terminal or a notebook, and elsewhere prints lines.

    Args:
        folder: The run's folder.
        total_steps: The steps that the run is to have.
        shares_the_terminal: Whether users' code may print or prompt, which live lines would garble.
    """

    def __init__(self, folder: Path, total_steps: int, shares_the_terminal: bool = False) -> None:
        self._folder = folder
        self._total_steps = total_steps
        self._line: dict[str, Any] | None = None  # This is the newest line since it started.
        self._seen = self._newest()
        self._activities: dict[str, str] = {}
        self._shown: tuple[dict[str, Any] | None, str] = None, _STARTING
        self._printed_at = 0.0
        self._ticked_at = time.monotonic()
        self._since_update = self._since_change = 0.0
        self._live: Live | None = None
        self._cell: Any = None
        if Console().is_jupyter:
            from IPython.display import display

            self._cell = display({"text/plain": _STARTING}, raw=True, display_id=True)
        elif sys.stdout.isatty() and not shares_the_terminal:
            console = Console(width=Console().width - 3)  # An echoed ^C must not wrap the line.
            self._live = Live(_STARTING, console=console, auto_refresh=False)

    def note(self, service: str, activity: str) -> None:
        """Learns what a service is doing or waiting for."""
        if self._activities.get(service, "") != activity:
            self._activities[service] = activity
            self._since_change = 0.0
        if activity and service == THIS_PROCESS:  # Nothing calls `refresh` until it has ended.
            self._show(self._line, activity, at_once=True)

    def refresh(self, last: bool = False) -> None:
        now = time.monotonic()
        tick, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK_SECONDS), now
        self._since_update += tick
        self._since_change += tick
        if (newest := self._newest()) and newest != self._seen:
            self._line = self._seen = newest
            self._since_update = self._since_change = 0.0
        is_waiting = self._since_update > _PATIENCE_SECONDS and not last
        self._show(self._line, self._waits() if is_waiting else "", at_once=last)
        if self._since_change - tick <= STALL_SECONDS < self._since_change:
            waits = self._waits(in_full=True)
            print(f"Nothing has moved for {STALL_SECONDS:.0f} s: {waits}.", flush=True)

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

    def _newest(self) -> dict[str, Any] | None:
        lines = filter(None, (newest_line(self._folder / name) for name in (METRICS, LATEST)))
        return max(lines, key=lambda line: line.get("updates", 0), default=None)

    def _waits(self, in_full: bool = False) -> str:
        """Names the services' own slow work. With none, or `in_full`, it adds the server's view."""
        own = {name: each for name, each in self._activities.items() if name != SERVER_NAME}
        words = [f"{name} is {each}" for name, each in own.items() if each]
        if (in_full or not words) and self._activities.get(SERVER_NAME):
            words.append(self._activities[SERVER_NAME])
        return escaped("; ".join(words)) or ("" if self._line else _STARTING)

    def _show(self, line: dict[str, Any] | None, waits: str, at_once: bool) -> None:
        if (line, waits) == self._shown or not (line or waits):
            return
        texts = [describe(line), describe_more(line)] if line else []
        if self._live:
            rows = [self._bar(line)] if line else []
            rows += [Text(each, no_wrap=True) for each in texts]
            self._live.update(Group(*rows, *([Text(waits)] if waits else [])), refresh=True)
        elif self._cell:
            outlook = [self._outlook(line)] if line else []
            self._cell.update({"text/plain": "\n".join([*outlook, *texts, waits])}, raw=True)
        elif at_once or time.monotonic() - self._printed_at >= PLAIN_SECONDS:
            self._printed_at = time.monotonic()
            if line and line != self._shown[0]:
                print(*texts, self._outlook(line), sep="  ", flush=True)
            if waits:
                print(waits, flush=True)
        else:
            return
        self._shown = line, waits

    def _bar(self, line: dict[str, Any]) -> Any:
        row = Table.grid(padding=(0, 2))
        row.add_row(ProgressBar(self._total_steps, line["env_steps"], 24), self._outlook(line))
        return row

    def _outlook(self, line: dict[str, Any]) -> str:
        done = f"{min(line['env_steps'] / self._total_steps, 1):.0%} of {self._total_steps:,}"
        if not (rate := line["steps_per_second"]):
            return done
        left = max(self._total_steps - line["env_steps"], 0) / rate
        return f"{done}, {timedelta(seconds=round(left))} left"
