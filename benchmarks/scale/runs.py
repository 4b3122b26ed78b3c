"""What the benchmarks of this folder share: starting a service, and reading a run's rate."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

COMMAND = [sys.executable, "-m", "millpond"]


@contextmanager
def service(*arguments: str) -> Iterator[subprocess.Popen[str]]:
    """Runs a command of Millpond's for as long as the block lasts."""
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def address_of(server: subprocess.Popen[str]) -> str:
    """Waits until a replay server says where it listens."""
    assert server.stderr
    for line in server.stderr:
        if found := re.search(r"127\.0\.0\.1:\d+", line):
            return found[0]
    sys.exit("the replay server did not start")


def cpu_seconds(pid: int) -> float:
    """Returns the CPU time that a process and its living children have used."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    own = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
    return own + sum(cpu_seconds(int(child)) for child in children)


def lines_of(folder: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def steady_rate(folder: str) -> float:
    """Returns the steps a second of a run's last two thirds."""
    lines = lines_of(folder)
    first, last = lines[len(lines) // 3], lines[-1]
    steps, seconds = (last[key] - first[key] for key in ("env_steps", "wall_seconds"))
    return float(steps / seconds)
