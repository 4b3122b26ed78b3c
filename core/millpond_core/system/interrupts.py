"""Keeps Ctrl-C from leaving a table, a writer or a sampler half changed.

A user may catch `KeyboardInterrupt`, as a notebook does, and go on with the same objects.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import ParamSpec, TypeVar

from millpond_core.system.stopping import STOP_SIGNALS, is_main_thread

P = ParamSpec("P")
T = TypeVar("T")

_Handler = Callable[[int, FrameType | None], object]

# `signal` is `_signal` with conversions to enums. With those, one swap of handlers and back takes
# 8 µs instead of 1, and this happens at every step.
_get_handler = _signal.getsignal
_sigaction = (lambda *_: 0) if sys.platform == "win32" else ctypes.PyDLL(None).sigaction
_SigactionStruct = ctypes.c_uint64 * 32  # This is larger than C's `struct sigaction`.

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
        if not is_main_thread():
            return
        try:
            for number in STOP_SIGNALS:
                handler = _get_handler(number)
                if callable(handler) and not isinstance(handler, Uninterrupted):
                    self._handlers[number] = handler
                    _set_handler(number, self)
        except BaseException:
            # A signal came before its handler was replaced, and that handler raised.
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._restore_handlers()
        except BaseException:
            # A signal came just after its handler was restored. The others must be restored too.
            self._restore_handlers()
            raise
        finally:
            self.deliver()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """Holds a signal back. This object is the signal's handler while the block runs."""
        if number == signal.SIGINT and number in self._held:
            self.deliver()
            self._handlers[number](number, frame)
        else:
            self._held[number] = frame

    def deliver(self) -> None:
        """Runs the handlers of the signals that have come so far."""
        if self._held:
            number, frame = self._held.popitem()
            # A handler that has just run may have set a new one for this signal.
            current = _get_handler(number)
            handler = self._handlers[number] if current is self else current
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


@contextmanager
def interruptible() -> Iterator[None]:
    """Leaves any `Uninterrupted` block that is under way, for the time of a `with` block."""
    handlers = map(_get_handler, STOP_SIGNALS if is_main_thread() else ())
    block = next((each for each in handlers if isinstance(each, Uninterrupted)), None)
    if block:
        block.__exit__()
    try:
        yield
    finally:
        if block:
            block.__enter__()


class InterruptibleCondition(threading.Condition):
    """A condition whose waits Ctrl-C can end, even inside an `Uninterrupted` block.

    Attributes:
        lock: Its mutex. Lock that directly where Ctrl-C may come: the condition's own `__enter__`
            is Python code, which Ctrl-C could interrupt and leave the mutex locked.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        super().__init__(self.lock)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits, and then delivers the held signals. It may return early, so use `wait_for`."""
        if not is_main_thread():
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
