"""A timer in the kernel that kills this process, even if none of its threads can run."""

import ctypes
import signal
import sys
import time
from typing import Self

# These are Linux's `struct sigevent` and `struct itimerspec`, with all that is not set left zero.
_Event = ctypes.c_int * 16
_Times = ctypes.c_long * 4


class KillTimer:
    """Sends SIGKILL when it runs out, unless its `with` block has ended. Only Linux has one."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("librt.so.1") if sys.platform == "linux" else None
        self._timer = ctypes.c_void_p()
        event = _Event(0, 0, signal.SIGKILL)
        if self._library and self._library.timer_create(
            time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)
        ):
            self._library = None

    def set(self, seconds: int) -> None:
        """Has the timer run out that long from now, and no earlier."""
        if self._library:
            self._library.timer_settime(self._timer, 0, _Times(0, 0, seconds), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._library:
            self._library.timer_delete(self._timer)
