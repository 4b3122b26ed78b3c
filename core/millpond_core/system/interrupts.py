"""Keeps Ctrl-C from leaving a table or a writer half changed.

A user may catch `KeyboardInterrupt`, as a notebook does, and go on with the same objects.
"""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable
from types import FrameType

from millpond_core.system.stopping import STOP_SIGNALS

# The functions of `signal` only wrap these in enums. That would cost every step 13 µs, and not 1.
_get_handler = _signal.getsignal
_set_handler = _signal.signal

_LONGEST_WAIT_SECONDS = 0.1


class Uninterrupted:
    """Runs Python's handlers of stop signals only after a `with` block, or at a second Ctrl-C.

    Unlike `stopping.saving`, it lets a signal with no handler end the process, and it is cheap
    enough to surround every step.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._held: dict[int, FrameType | None] = {}
        # A signal may cut short the swapping of handlers. One that stays must pass signals on.
        self._is_holding = False

    def __enter__(self) -> None:
        if _is_main_thread():
            for number in STOP_SIGNALS:
                if callable(handler := _get_handler(number)):
                    self._handlers[number] = handler
                    _set_handler(number, self)
        self._is_holding = True

    def __exit__(self, *_: object) -> None:
        self._is_holding = False
        for number, handler in self._handlers.items():
            if _get_handler(number) is self:
                _set_handler(number, handler)
        self.deliver()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """Is the handler while the block runs."""
        is_second_ctrl_c = number == signal.SIGINT and number in self._held
        self._held[number] = frame
        if is_second_ctrl_c or not self._is_holding:
            self.deliver()

    def deliver(self) -> None:
        """Runs the handlers of the signals that have come so far."""
        while self._held:
            number, frame = self._held.popitem()
            self._handlers[number](number, frame)


class InterruptibleCondition(threading.Condition):
    """A condition whose waits Ctrl-C can end, even inside an `Uninterrupted` block."""

    def wait(self, timeout: float | None = None) -> bool:
        """May return early, so call it through `wait_for`."""
        longest = _LONGEST_WAIT_SECONDS
        notified = super().wait(longest if timeout is None else min(timeout, longest))
        if _is_main_thread():
            for handler in map(_get_handler, STOP_SIGNALS):
                if isinstance(handler, Uninterrupted):
                    handler.deliver()
        return notified


def _is_main_thread() -> bool:
    """Signals interrupt no other."""
    return threading.current_thread() is threading.main_thread()
