"""Keeps Ctrl-C from leaving a table, a writer or a sampler half changed.

A user may catch `KeyboardInterrupt`, as a notebook does, and go on with the same objects.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import functools
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

from millpond_core.system.stopping import STOP_SIGNALS

P = ParamSpec("P")
T = TypeVar("T")

_Handler = Callable[[int, FrameType | None], object]

# The functions of `signal` only wrap those of `_signal` in enums, at 13 µs a block instead of 1.
_get_handler = _signal.getsignal
_sigaction = ctypes.PyDLL(None).sigaction
_SigactionStruct = ctypes.c_uint64 * 32  # This is room enough on any system.

_LONGEST_WAIT_SECONDS = 0.05


class Uninterrupted:
    """Runs Python's handlers of stop signals only after a `with` block, or at a second Ctrl-C.

    Every long wait in the block must be that of an `InterruptibleCondition`. Blocks may be nested.
    Unlike `stopping.saving`, it lets a signal with no handler end the process, and it is cheap
    enough to surround every step.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, _Handler] = {}
        self._held: dict[int, FrameType | None] = {}

    def __enter__(self) -> None:
        if not _is_main_thread():
            return
        try:
            for number in STOP_SIGNALS:
                handler = _get_handler(number)
                if callable(handler) and not isinstance(handler, Uninterrupted):
                    self._handlers[number] = handler
                    _set_handler(number, self)
        except BaseException:  # A handler that was yet to be replaced has raised.
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._restore_handlers()
        except BaseException:  # A handler that is back has raised, so the others are put back now.
            self._restore_handlers()
            raise
        finally:
            self.deliver()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """Is the handler while the block runs."""
        if number == signal.SIGINT and number in self._held:
            self.deliver()
            self._handlers[number](number, frame)
        else:
            self._held[number] = frame

    def deliver(self) -> None:
        """Runs the handlers of the signals that have come so far."""
        if self._held:
            number, frame = self._held.popitem()
            # One handler may have replaced another by now.
            handler = self._handlers[number] if (now := _get_handler(number)) is self else now
            try:
                if callable(handler):
                    handler(number, frame)
            finally:
                self.deliver()

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            if _get_handler(number) is self:
                _set_handler(number, handler)


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function's whole body an `Uninterrupted` block."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        with Uninterrupted():
            return function(*arguments, **keywords)

    return call


class InterruptibleCondition(threading.Condition):
    """A condition whose waits Ctrl-C can end, even inside an `Uninterrupted` block."""

    def wait(self, timeout: float | None = None) -> bool:
        """May return early, so call it through `wait_for`."""
        if not _is_main_thread():
            return super().wait(timeout)
        longest = _LONGEST_WAIT_SECONDS
        notified = super().wait(longest if timeout is None else min(timeout, longest))
        for handler in map(_get_handler, STOP_SIGNALS):
            if isinstance(handler, Uninterrupted):
                handler.deliver()
        return notified


def _set_handler(number: int, handler: _Handler) -> None:
    """Replaces Python's handler, but not one that a library such as a simulator has set in C."""
    in_c = _SigactionStruct()
    _sigaction(number, None, in_c)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, in_c, None)


def _is_main_thread() -> bool:
    """Signals interrupt no other."""
    return threading.current_thread() is threading.main_thread()
