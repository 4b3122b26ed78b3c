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

from millpond.launch.process import EXIT_INTERRUPTED, die_with_parent
from millpond_actor.heartbeat import Heartbeat
from millpond_core.errors import how_it_ended

_POLL_SECONDS = 0.05
_STOP_SECONDS = 4.0


def fork_watched_child() -> Heartbeat:
    """Makes this process the watchdog, and returns only in its child, which is to be the actor.

    It forks, so it must be called before gRPC or torch starts a thread.
    """
    heartbeat = Heartbeat()
    parent = os.getpid()
    while child := os.fork():
        try:
            cause = _watch(child, heartbeat)
        except KeyboardInterrupt:
            _stop(child)
        heartbeat.fail(cause)
    signal.signal(signal.SIGINT, lambda *_: None)  # The parent gets Ctrl-C too, and passes it on.
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    die_with_parent(signal.SIGKILL)
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    return heartbeat


def _watch(child: int, heartbeat: Heartbeat) -> str:
    """Waits until the environment crashes or hangs the child, and returns which it was.

    If the child ends in any other way, this process ends in the same way.
    """
    signal.signal(signal.SIGCONT, lambda *_: _signal([child], signal.SIGCONT))
    call = None
    waited = 0.0
    while not (found := os.waitpid(child, os.WNOHANG))[0]:
        time.sleep(_POLL_SECONDS)
        # The time is counted and not read off a clock, so that time spent frozen is no hang.
        waited = waited + _POLL_SECONDS if call is not None and heartbeat.call == call else 0.0
        call = heartbeat.call
        if waited > heartbeat.hang_seconds:
            _signal([child], signal.SIGUSR1)  # This makes it print its stack.
            time.sleep(0.2)
            _kill(child)
            return f"a call hung for {heartbeat.hang_seconds:g} s (actor.hang_seconds)"
    code = os.waitstatus_to_exitcode(found[1])
    if heartbeat.call is not None:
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
    """Returns the process and, where the system lists them, all that it has started."""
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
    """Suspends this process when its parent is, and exits when its parent does.

    The parent is the process that people see and send signals to.
    """
    while os.getppid() == parent:
        with suppress(OSError):
            if Path(f"/proc/{parent}/stat").read_text().rpartition(") ")[2].startswith("T"):
                os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.25)
    os._exit(1)
