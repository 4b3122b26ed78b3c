"""The parent of the services of `train`. It imports torch once, and forks each of them.

The supervisor starts it, and holds the other end of its connection. It first receives the
supervisor's `sys.path`, and then a `StartRequest` for each child. It sends a `ChildEvent` when a
child starts and when it ends. If the connection closes, `train` has gone, and it stops the rest.
"""

import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

from millpond.launch import process, relay
from millpond_core.errors import ConfigError
from millpond_core.system.stopping import STOP_SIGNALS

_POLL_SECONDS = 0.02


class StartRequest(NamedTuple):
    """A child to start.

    Attributes:
        name: Its name, for `top` and in messages.
        work: What it runs.
        threads: The threads that torch may use in it.
        log: The file that its output is appended to.
        grace_seconds: How long it may take to stop, before it is killed.
    """

    name: str
    work: Callable[[], None]
    threads: int
    log: Path
    grace_seconds: float


class ChildEvent(NamedTuple):
    """The named child has started with this `pid`, or else has ended with this `exit_code`."""

    name: str
    pid: int | None = None
    exit_code: int | None = None


def main() -> None:
    # A job manager signals every process, but this one must outlive its children's last saves.
    # Each child unblocks the signals once it is ready for them.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    connection = Connection(int(sys.argv[1]))
    # Plugins that `train` could import must be found here too.
    sys.path += [path for path in connection.recv() if path not in sys.path]
    process.prepare(threads=1)
    gc.disable()  # It would find nothing in what is imported, and slow the imports down.
    # None of these may start a thread, open a channel or touch a GPU.
    import numpy as np
    import torch

    import millpond_core.client.run
    import millpond_core.tensors.convert
    import millpond_core.tensors.weights  # noqa: F401
    from millpond_core.tensors.kernel import start_compiler

    start_compiler()
    gc.freeze()
    gc.enable()

    request = _serve(connection)
    # From here on, this is a child.
    connection.close()
    os.setpgid(0, 0)
    request.log.parent.mkdir(parents=True, exist_ok=True)
    log = os.open(request.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    process.set_name(request.name)
    process.die_with_parent(signal.SIGTERM)
    relay.connect(request.name, int(sys.argv[2]))
    if "PYTHONBREAKPOINT" not in os.environ:  # That may name a debugger which needs no terminal.
        sys.breakpointhook = _refuse_breakpoint
    np.random.seed()
    torch.set_num_threads(request.threads)
    process.run_to_exit(request.work)


def _refuse_breakpoint(*arguments: object, **keywords: object) -> NoReturn:
    caller = traceback.extract_stack(limit=2)[0]
    raise ConfigError(
        f"the breakpoint() at {caller.filename}:{caller.lineno} is in a process that has no "
        "terminal: train with --in-process, or in_process=True, to stop there"
    )


def _serve(connection: Connection) -> StartRequest:
    """Forks a child for each request. It returns only in a child, with that child's request."""
    children: dict[int, StartRequest] = {}
    while True:
        if connection.poll(_POLL_SECONDS):
            try:
                request: StartRequest = connection.recv()
            except (EOFError, ConnectionError):
                _stop_and_exit(children)
            pid = os.fork()
            if pid == 0:
                return request
            with suppress(OSError):
                os.setpgid(pid, pid)  # The group holds whatever processes an environment starts.
            children[pid] = request
            _send(connection, ChildEvent(request.name, pid=pid))
        for event in _reap(children):
            _send(connection, event)


def _reap(children: dict[int, StartRequest]) -> list[ChildEvent]:
    """Forgets the children that have ended, and kills what they left running."""
    ended = []
    while children:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            break
        process.signal_group(pid, signal.SIGKILL)
        ended.append(
            ChildEvent(children.pop(pid).name, exit_code=os.waitstatus_to_exitcode(status))
        )
    return ended


def _stop_and_exit(children: dict[int, StartRequest]) -> NoReturn:
    asked_at = time.monotonic()
    for pid in children:
        process.signal_group(pid, signal.SIGTERM)
    while children:
        time.sleep(_POLL_SECONDS)
        for pid, request in children.items():
            if time.monotonic() > asked_at + request.grace_seconds:
                process.signal_group(pid, signal.SIGKILL)
        _reap(children)
    os._exit(0)


def _send(connection: Connection, event: ChildEvent) -> None:
    with suppress(ConnectionError):
        connection.send(event)
