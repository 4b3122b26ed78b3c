"""How a process takes the signals that ask it to stop, so that none of them spoils a save.

A job manager sends SIGTERM to every process of a job, and a parent then passes its own on. So a
process must expect several, and only a second Ctrl-C means "do not wait".
"""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

log = logging.getLogger("millpond")

STOP_SIGNALS = tuple(s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP"))
"""Windows has no SIGHUP."""


class Terminated(KeyboardInterrupt):
    """Unwinds a process as Ctrl-C does, but for SIGTERM or a closed terminal."""


def unwind_on_stop_signals() -> None:
    """Has the first stop signal raise `KeyboardInterrupt`. After it, only Ctrl-C raises again."""

    def unwind(number: int, frame: FrameType | None) -> NoReturn:
        for each in _heeded(signal.SIGTERM, signal.SIGHUP):
            signal.signal(each, lambda *_: None)
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated

    for number in {signal.SIGTERM, *_heeded(*STOP_SIGNALS)}:
        signal.signal(number, unwind)
    # A service that `train` has forked starts with these blocked.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextmanager
def saving(loss: str | None) -> Iterator[None]:
    """Holds stop signals back until the block has ended. Only a second Ctrl-C interrupts it.

    Args:
        loss: What a warning says has been lost if the block is interrupted, or None for no warning.
    """
    if not is_main_thread():
        yield
        return
    # In a `finally` or an `__exit__`, this is the exception that led there. If it came from a
    # Ctrl-C, the next Ctrl-C is already the second.
    unwinding = sys.exception()
    is_after_ctrl_c = isinstance(unwinding, KeyboardInterrupt) and not isinstance(
        unwinding, Terminated
    )
    held: set[int] = set()

    def hold(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and (is_after_ctrl_c or number in held):
            held.clear()
            raise KeyboardInterrupt
        held.add(number)

    handlers = {number: signal.signal(number, hold) for number in _heeded(*STOP_SIGNALS)}
    try:
        yield
    except KeyboardInterrupt:
        if loss:
            log.warning("a second Ctrl-C cut the save short: %s", loss)
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in held:
            signal.raise_signal(number)


def is_main_thread() -> bool:
    """Says whether this is the main thread, which is the only one that signals interrupt."""
    return threading.current_thread() is threading.main_thread()


def _heeded(*numbers: int) -> list[int]:
    """Leaves out the signals that are ignored, as under nohup, or that C code handles."""
    return [each for each in numbers if signal.getsignal(each) not in (signal.SIG_IGN, None)]
