"""The processes of a local run: started together, restarted if killed, and always stopped."""

import json
import logging
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from millpond.nursery import GRACE_SECONDS, PATH_VARIABLE, SERVER_GRACE_SECONDS, signal_group
from millpond.process import EXIT_INTERRUPTED, EXIT_NO_SERVER, THREAD_VARIABLES
from millpond_core.errors import MillpondError, how_it_ended

log = logging.getLogger("millpond")
_TAIL_LINES = 40
MOST_RESTARTS, WITHIN_SECONDS = 5, 300.0


@dataclass
class Child:
    name: str
    order: dict[str, Any]
    pid: int | None = None  # while it runs
    code: int | None = None
    restarts: list[float] = field(default_factory=list)

    def may_restart(self) -> bool:
        now = time.monotonic()
        self.restarts = [*(each for each in self.restarts if each > now - WITHIN_SECONDS), now]
        return len(self.restarts) <= MOST_RESTARTS

    def failure(self, code: int) -> MillpondError:
        tail = Path(path := self.order["log"]).read_text(errors="replace").splitlines()
        first = f"{self.name} {how_it_ended(code)}. The end of {path}:"
        return MillpondError("\n".join([first, *tail[-_TAIL_LINES:]]))


class Supervisor:
    """The first child is the server."""

    def __init__(self, logs: Path, flags: Mapping[str, object]) -> None:
        """Every child gets `flags` as variables, which keeps a token out of command lines."""
        self._logs, self._children, self._unread = logs, list[Child](), b""
        # The parent has folded its own variables into the config already.
        variables = {k: v for k, v in os.environ.items() if not k.startswith("MILLPOND_")}
        variables |= {PATH_VARIABLE: json.dumps(sys.path), "PYTHONUNBUFFERED": "1"}
        variables |= {f"MILLPOND_{k.upper()}": str(v) for k, v in flags.items() if v}
        # A session of its own keeps Ctrl-C from reaching the children in no set order.
        self._nursery: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "millpond.nursery"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=variables | dict.fromkeys(THREAD_VARIABLES, "1"),
            start_new_session=True,
        )

    def start(self, name: str, arguments: Sequence[str], threads: int = 1) -> Child:
        order = {
            "name": name,
            "arguments": arguments,
            "threads": threads,
            "log": str(self._logs / f"{name}.log"),
            "grace": GRACE_SECONDS if self._children else SERVER_GRACE_SECONDS,
        }
        self._children.append(child := Child(name, order))
        self._launch(child)
        return child

    def check(self, seconds: float) -> None:
        """Waits that long for news. Restarts children that were killed or cut off, and raises the
        error of one that failed.
        """
        if not self._listen(seconds):
            raise MillpondError(f"the services' parent {how_it_ended(self._nursery.wait())}")
        for child in self._children:
            if (code := child.code) is None or (code == 0 and child is not self._children[0]):
                continue
            if not (
                (code <= 0 or code in (EXIT_INTERRUPTED, EXIT_NO_SERVER)) and child.may_restart()
            ):
                raise child.failure(code)
            log.warning("%s %s, and is started again", child.name, how_it_ended(code))
            self._launch(child)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """The server stops last. A second Ctrl-C skips the waiting."""
        try:
            self._terminate(self._children[1:], GRACE_SECONDS)
            self._terminate(self._children[:1], SERVER_GRACE_SECONDS)
        finally:
            for child in self._children:
                if child.pid:
                    signal_group(child.pid, signal.SIGKILL)
            self._nursery.communicate()

    def _launch(self, child: Child) -> None:
        child.code = None
        with suppress(BrokenPipeError):
            self._nursery.stdin.write(json.dumps(child.order).encode() + b"\n")

    def _listen(self, seconds: float) -> bool:
        """Whether the nursery is still there."""
        if not select.select([self._nursery.stdout], [], [], seconds)[0]:
            return True
        data = self._nursery.stdout.read(1 << 16)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for name, pid, code in map(json.loads, lines):
            child = next(c for c in self._children if (c.name == name if name else c.pid == pid))
            child.pid, child.code = pid if name else None, code
        return bool(data)

    def _terminate(self, children: list[Child], seconds: float) -> None:
        deadline, told = time.monotonic() + seconds, set[int]()
        while any(child.code is None for child in children) and time.monotonic() < deadline:
            for pid in {child.pid for child in children if child.pid} - told:
                told.add(pid)
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
            if not self._listen(0.1):
                return
