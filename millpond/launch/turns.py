"""Lets functions that wait for each other take turns on one thread."""

from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch
from greenlet import getcurrent, greenlet

from millpond_core.data.seeding import keeping_generators
from millpond_core.system.interrupts import interruptible
from millpond_core.system.stopping import Terminated


class Turns:
    """Runs each function as a coroutine, which keeps the thread until it calls `pause`.

    Each finds the global random generators and torch's gradient mode as it left them.
    """

    def __init__(self) -> None:
        self._caller = getcurrent()
        self._coroutines: list[greenlet] = []

    def add(self, work: Callable[[], object]) -> greenlet:
        """Returns the coroutine. Its `switch` gives it a turn, and it is `dead` once it ends."""
        self._coroutines.append(greenlet(work))
        return self._coroutines[-1]

    def pause(self) -> None:
        """Ends the turn of the coroutine that calls it."""
        with interruptible(), keeping_generators(), torch.enable_grad():
            self._caller.switch()

    def close(self) -> None:
        """Unwinds those that have not ended as a stop signal would, from the last to the first."""
        with ExitStack() as stack:
            for coroutine in self._coroutines:
                stack.callback(_stop, coroutine)


def _stop(coroutine: greenlet) -> None:
    with suppress(Terminated):
        if coroutine:  # It has begun, and has not ended.
            coroutine.throw(Terminated)
        while coroutine:
            coroutine.switch()
