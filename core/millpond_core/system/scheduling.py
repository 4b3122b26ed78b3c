"""How Millpond's threads share a machine's cores."""

import os
import sys
from contextlib import suppress


def cores() -> int:
    """Returns how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def schedule_as_batch_work() -> None:
    """Has Linux treat the calling thread, and any that it starts, as batch work.

    Such a thread gets the same share of the cores as before. But when it wakes and no core is idle,
    it waits for the running thread's turn to end, so a message does not interrupt its sender.
    A scheduling policy that the user has chosen is left as it is.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # A sandbox may forbid it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
