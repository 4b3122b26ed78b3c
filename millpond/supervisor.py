"""The processes of a local run: started together, restarted if killed, and always stopped."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from millpond.child import GRACE_SECONDS, PATH_VARIABLE, SERVER_GRACE_SECONDS
from millpond.process import EXIT_INTERRUPTED, EXIT_NO_SERVER, THREAD_VARIABLES
from millpond_core.errors import MillpondError, how_it_ended

log = logging.getLogger("millpond")
_TAIL_LINES = 40
MOST_RESTARTS, WITHIN_SECONDS = 5, 300.0


@dataclass
class Child:
    name: str
    launch: Callable[[], subprocess.Popen[bytes]]
    process: subprocess.Popen[bytes]
    log: Path
    restarts: list[float] = field(default_factory=list)

    def revive(self) -> bool:
        now = time.monotonic()
        self.restarts = [*(each for each in self.restarts if each > now - WITHIN_SECONDS), now]
        if len(self.restarts) > MOST_RESTARTS:
            return False
        log.warning("%s %s, and is started again", self.name, self._ending())
        self.signal_group(signal.SIGKILL)
        self.process.communicate()
        self.process = self.launch()
        return True

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def failure(self) -> MillpondError:
        tail = self.log.read_text(errors="replace").splitlines()[-_TAIL_LINES:]
        first = f"{self.name} {self._ending()}. The end of {self.log}:"
        return MillpondError("\n".join([first, *tail]))

    def _ending(self) -> str:
        return how_it_ended(self.process.returncode)


class Supervisor:
    def __init__(self, logs: Path, flags: Mapping[str, object]) -> None:
        """Every child gets `flags` as variables, which keeps a token out of command lines."""
        self._logs, self._children = logs, list[Child]()
        # The parent has folded its own variables into the config already.
        self._variables = {k: v for k, v in os.environ.items() if not k.startswith("MILLPOND_")}
        self._variables |= {PATH_VARIABLE: json.dumps(sys.path), "PYTHONUNBUFFERED": "1"}
        self._variables |= {f"MILLPOND_{k.upper()}": str(v) for k, v in flags.items() if v}

    def start(self, name: str, arguments: Sequence[str], threads: int = 1) -> Child:
        path = self._logs / f"{name}.log"

        def launch() -> subprocess.Popen[bytes]:
            with path.open("ab") as file:
                # A session of its own keeps Ctrl-C from reaching the children in no set order, and
                # makes a group of whatever processes an environment starts.
                return subprocess.Popen(
                    [sys.executable, "-P", "-m", "millpond.child", *arguments],
                    stdin=subprocess.PIPE,
                    stdout=file,
                    stderr=subprocess.STDOUT,
                    env=self._variables | dict.fromkeys(THREAD_VARIABLES, str(threads)),
                    start_new_session=True,
                )

        self._children.append(Child(name, launch, launch(), path))
        return self._children[-1]

    def check(self) -> None:
        """Restarts children that were killed or cut off. Raises the error of one that failed."""
        for child in self._children:
            code = child.process.poll()
            if code is None or (code == 0 and child is not self._children[0]):
                continue
            if not ((code <= 0 or code in (EXIT_INTERRUPTED, EXIT_NO_SERVER)) and child.revive()):
                raise child.failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """The first child, the server, stops last. A second Ctrl-C skips the waiting."""
        try:
            _terminate(self._children[1:], GRACE_SECONDS)
            _terminate(self._children[:1], SERVER_GRACE_SECONDS)
        finally:
            for child in self._children:
                child.signal_group(signal.SIGKILL)
            for child in self._children:
                child.process.communicate()


def _terminate(children: list[Child], seconds: float) -> None:
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + seconds
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(deadline - time.monotonic(), 0))
