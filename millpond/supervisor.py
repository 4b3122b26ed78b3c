"""The processes of a local run: started together, watched, and always stopped."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from millpond.child import GRACE_SECONDS, PATH_VARIABLE
from millpond.process import EXIT_NO_SERVER, THREAD_VARIABLES
from millpond_core.errors import MillpondError

_TAIL_LINES = 40


@dataclass
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def failure(self) -> MillpondError:
        code = self.process.returncode
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        tail = self.log.read_text(errors="replace").splitlines()[-_TAIL_LINES:]
        return MillpondError("\n".join([f"{self.name} {how}. The end of {self.log}:", *tail]))


class Supervisor:
    def __init__(self, logs: Path, flags: Mapping[str, object]) -> None:
        """Every child gets `flags` as variables, which keeps a token out of command lines."""
        self._logs, self._children = logs, list[Child]()
        # The parent has folded its own variables into the config already.
        self._variables = {k: v for k, v in os.environ.items() if not k.startswith("MILLPOND_")}
        self._variables |= {PATH_VARIABLE: json.dumps(sys.path), "PYTHONUNBUFFERED": "1"}
        self._variables |= {f"MILLPOND_{k.upper()}": str(v) for k, v in flags.items() if v}

    def start(self, name: str, arguments: Sequence[str], threads: int = 1) -> Child:
        log = self._logs / f"{name}.log"
        with log.open("wb") as file:
            # A session of its own keeps Ctrl-C from reaching the children in no set order, and
            # makes a group of whatever processes an environment starts.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "millpond.child", *arguments],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=subprocess.STDOUT,
                env=self._variables | dict.fromkeys(THREAD_VARIABLES, str(threads)),
                start_new_session=True,
            )
        self._children.append(Child(name, process, log))
        return self._children[-1]

    def check(self) -> None:
        """Raises the error of the child that failed first."""
        if self._failed():
            # Losing the server is a symptom, and the server's exit may be a moment behind it.
            if all(child.process.returncode == EXIT_NO_SERVER for child in self._failed()):
                with suppress(subprocess.TimeoutExpired):
                    self._children[0].process.wait(2.0)
            suspects = [c for c in self._children[:1] if c.process.poll() == 0] + self._failed()
            raise min(suspects, key=lambda c: c.process.returncode == EXIT_NO_SERVER).failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """The first child, the server, stops last. A second Ctrl-C skips the waiting."""
        try:
            _terminate(self._children[1:])
            _terminate(self._children[:1])
        finally:
            for child in self._children:
                child.signal_group(signal.SIGKILL)
            for child in self._children:
                child.process.communicate()

    def _failed(self) -> list[Child]:
        return [child for child in self._children if child.process.poll()]


def _terminate(children: list[Child]) -> None:
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(deadline - time.monotonic(), 0))
