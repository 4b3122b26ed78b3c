"""An actor's parent process, which starts it again if a simulator takes it down or hangs it.

Nothing inside a process can be relied on to survive a segfault, or to interrupt a loop in C.
"""

import faulthandler
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from millpond.process import EXIT_INTERRUPTED, die_with_parent
from millpond_actor.pulse import Pulse
from millpond_core.errors import how_it_ended

_POLL_SECONDS = 0.05
_STOP_SECONDS = 4.0


def keep() -> Pulse:
    """Returns in a forked child, so it must come before gRPC or torch starts a thread."""
    pulse, parent = Pulse(), os.getpid()
    while child := os.fork():
        try:
            cause = _watch(child, pulse)
        except KeyboardInterrupt:
            _stop(child)
        pulse.fail(cause)
    signal.signal(signal.SIGINT, lambda *_: None)  # the parent gets Ctrl-C too, and passes it on
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    die_with_parent(signal.SIGKILL)
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    return pulse


def _watch(child: int, pulse: Pulse) -> str:
    """Returns what the environment did to the child. If the child ends otherwise, so does this."""
    signal.signal(signal.SIGCONT, lambda *_: _signal([child], signal.SIGCONT))
    call, waited = None, 0.0
    while not (found := os.waitpid(child, os.WNOHANG))[0]:
        time.sleep(_POLL_SECONDS)
        # Counted and not read off a clock, so that time spent frozen is no hang.
        waited = waited + _POLL_SECONDS if call is not None and pulse.call == call else 0.0
        call = pulse.call
        if waited > pulse.hang_seconds:
            _signal([child], signal.SIGUSR1)  # it prints where it is
            time.sleep(0.2)
            _kill(child)
            return f"a call hung for {pulse.hang_seconds:g} s (actor.hang_seconds)"
    code = os.waitstatus_to_exitcode(found[1])
    if pulse.call is not None:
        return f"inside a call to it, the process {how_it_ended(code)}"
    if code < 0:
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


def _stop(child: int) -> NoReturn:
    _signal([child], signal.SIGTERM)
    deadline = time.monotonic() + _STOP_SECONDS
    with suppress(KeyboardInterrupt, ChildProcessError):
        while not os.waitpid(child, os.WNOHANG)[0]:
            if time.monotonic() > deadline:
                _kill(child)
            time.sleep(_POLL_SECONDS)
    sys.exit(EXIT_INTERRUPTED)


def _kill(child: int) -> None:
    _signal(_family(child), signal.SIGKILL)
    os.waitpid(child, 0)


def _family(pid: int) -> list[int]:
    """The process and, where the system lists them, all that it has started."""
    found = [pid]
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += [each for child in listing.read_text().split() for each in _family(int(child))]
    return found


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _follow(parent: int) -> None:
    """The parent is the process that people signal, so this one stops and dies with it."""
    while os.getppid() == parent:
        with suppress(OSError):
            if Path(f"/proc/{parent}/stat").read_text().rpartition(") ")[2].startswith("T"):
                os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.25)
    os._exit(1)
