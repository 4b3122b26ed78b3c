"""A row of the table of features, and the ways in which its two sides are timed."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

SB3 = "Stable-Baselines3"
MILLPOND = (sys.executable, "-m", "millpond")


class Row(NamedTuple):
    """Each side returns the seconds that it takes for one `unit` of the work."""

    name: str
    unit: str
    ours: Callable[[], float]
    peer: str
    theirs: Callable[[], float]


def once(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def repeatedly(work: Callable[[], object], seconds: float = 0.5) -> float:
    """Returns the mean time of a call, after a warm-up."""
    work()
    started, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        work()
        calls += 1
    return elapsed / calls


def command(*words: object) -> float:
    """Times a whole process."""
    return once(lambda: subprocess.run(list(map(str, words)), check=True, capture_output=True))
