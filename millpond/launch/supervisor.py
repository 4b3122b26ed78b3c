"""The processes of a local run: started together, restarted if killed, and always stopped."""

import logging
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from millpond.launch import fork_server, process
from millpond.launch.fork_server import ChildEvent, StartRequest
from millpond.launch.relay import Relay
from millpond_core.errors import ConfigError, MillpondError, how_it_ended
from millpond_core.system.stopping import saving
from millpond_core.wire import invitation

log = logging.getLogger("millpond")

MOST_RESTARTS = 5
RESTARTS_WITHIN_SECONDS = 300.0
_TAIL_LINES = 40
_MOST_LINES = 300
_TRACEBACK = "Traceback (most recent call last)"
_GANG_SECONDS = 5.0
_QUIET_SECONDS = 3.0  # A stop that takes longer than this says what it is waiting for.


class Role(NamedTuple):
    """How a kind of service stops.

    Attributes:
        grace_seconds: How long it may take, before it is killed.
        loss: What is lost if it does not stop by itself, or None if it saves nothing.
    """

    grace_seconds: float
    loss: str | None


ACTOR = Role(5.0, None)
LEARNER = Role(300.0, "its updates since the last checkpoint are lost")
FOLLOWER = Role(2.0, None)  # This is a rank after the first.
SERVER = Role(math.inf, "its unserved paths, and its windows since the last snapshot, are lost")


@dataclass
class Child:
    """One service.

    Attributes:
        pid: Its process, while that runs.
        exit_code: How it ended, or None while it starts or runs.
        restart_times: When it was restarted lately.
        log_start: How much its log held already, from earlier commands.
        gang: The ranks of its learner, with itself, which can only be restarted together.
    """

    request: StartRequest
    role: Role
    pid: int | None = None
    exit_code: int | None = None
    restart_times: list[float] = field(default_factory=list)
    log_start: int = 0
    gang: "list[Child]" = field(default_factory=list, repr=False, compare=False)

    def count_restart(self) -> bool:
        """Counts one more restart, and returns whether that is within the limit."""
        now = time.monotonic()
        recent = [each for each in self.restart_times if each > now - RESTARTS_WITHIN_SECONDS]
        self.restart_times = [*recent, now]
        return len(self.restart_times) <= MOST_RESTARTS

    def failure(self, exit_code: int) -> MillpondError:
        """Returns an error that says how it ended, with the end of its log."""
        ending = f"{self.request.name} {how_it_ended(exit_code)}"
        try:
            written = self.request.log.read_bytes()[self.log_start :]
            lines = written.decode(errors="replace").splitlines()
        except OSError as error:
            return MillpondError(f"{ending}, and its log cannot be read: {error}")
        heading = f"{ending}. The end of {self.request.log}:"
        kind = ConfigError if exit_code == process.EXIT_CONFIG else MillpondError
        # A traceback is shown whole, since the user's own line may be far above its end.
        starts = [n for n, line in enumerate(lines) if _TRACEBACK in line][-1:]
        first = min([len(lines) - _TAIL_LINES, *starts])
        return kind("\n".join([heading, *lines[max(first, len(lines) - _MOST_LINES, 0) :]]))


def _was_stopped(exit_code: int) -> bool:
    """Says whether a child ended for a cause outside itself, so that it may be started again."""
    return exit_code <= 0 or exit_code in (process.EXIT_INTERRUPTED, process.EXIT_NO_SERVER)


class Supervisor:
    """Starts services through a fork server, and stops them all when its `with` block ends.

    Args:
        logs: The folder for their output.
        on_activity: Is given a service's name, and what that is doing or waiting for.
    """

    def __init__(self, logs: Path, on_activity: Callable[[str, str], None]) -> None:
        self._logs = logs
        self._on_activity = on_activity
        self._relay = Relay(logs, on_activity)
        self._children: dict[str, Child] = {}
        self._connection, theirs = multiprocessing.Pipe()
        # The parent has folded its own variables into the config already.
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("MILLPOND_") or name in invitation.VARIABLES
        }
        variables |= dict.fromkeys(process.THREAD_VARIABLES, "1") | {"PYTHONUNBUFFERED": "1"}
        inherited = [theirs.fileno(), self._relay.inlet.fileno()]
        with theirs:
            self._fork_server = subprocess.Popen(
                [
                    *(sys.executable, "-P", "-c"),
                    f"from {fork_server.__name__} import main; main()",
                    *map(str, inherited),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=inherited,
                env=variables,
                start_new_session=True,  # Or Ctrl-C would reach the children in no set order.
            )
        self._connection.send(sys.path)

    def start(self, name: str, work: Callable[[], None], role: Role, threads: int = 1) -> Child:
        """Starts a process that runs `work`, which must be picklable."""
        request = StartRequest(name, work, threads, self._logs / f"{name}.log", role.grace_seconds)
        log_start = request.log.stat().st_size if request.log.exists() else 0
        self._children[name] = Child(request, role, log_start=log_start)
        self.launch(self._children[name])
        return self._children[name]

    def launch(self, child: Child) -> None:
        """Starts a child that is not running."""
        child.exit_code = None
        self._on_activity(child.request.name, "")
        with suppress(ConnectionError):  # The next `check` reports a fork server that has gone.
            self._connection.send(child.request)

    def check(self, seconds: float) -> list[Child]:
        """Waits up to that long for events, and restarts children that were killed or cut off.

        It also passes on the children's warnings.

        Returns:
            The children that it has restarted.

        Raises:
            MillpondError: A child failed, or has been restarted too often.
        """
        if not self._take_events(seconds):
            raise MillpondError(f"the services' parent {how_it_ended(self._fork_server.wait())}")
        self._relay.pass_on()
        restarted = []
        for name, child in self._children.items():
            code = child.exit_code
            if code is None or (code == 0 and child.role is not SERVER):
                continue
            together = child.gang or [child]
            self._end_gang(together)
            for each in together:
                if each.exit_code is not None and not _was_stopped(each.exit_code):
                    raise each.failure(each.exit_code)
            if not together[0].count_restart():
                raise child.failure(code)
            others = " with the other ranks" if child.gang else ""
            log.warning("%s %s, and is started again%s", name, how_it_ended(code), others)
            for each in together:
                self.launch(each)
            restarted += together
        return restarted

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Stops the clients and then the server. A second Ctrl-C skips the waiting."""
        running = [child for child in self._children.values() if child.exit_code is None]
        with saving(loss=None):  # `_warn_of_loss` says it for each child.
            try:
                self._terminate([child for child in running if child.role is not SERVER])
                self._terminate([child for child in running if child.role is SERVER])
            except KeyboardInterrupt:
                for child in running:
                    if child.pid:
                        process.signal_group(child.pid, signal.SIGKILL)
                    self._warn_of_loss(child)
                raise
            finally:
                self._connection.close()
                self._fork_server.wait()
                self._relay.close()
        for child in running:
            if child.exit_code is not None:
                self._warn_of_loss(child)

    def _end_gang(self, children: list[Child]) -> None:
        """Ends the ranks that are left. They get a moment, since one may yet say why it failed."""
        deadline = time.monotonic() + _GANG_SECONDS
        while time.monotonic() < deadline and any(each.exit_code is None for each in children):
            self._take_events(0.1)
        self._terminate([each for each in children if each.exit_code is None])

    def _take_events(self, seconds: float) -> bool:
        """Waits up to that long for events. Returns whether the fork server is still there."""
        try:
            while self._connection.poll(seconds):
                event: ChildEvent = self._connection.recv()
                self._children[event.name].pid = event.pid
                self._children[event.name].exit_code = event.exit_code
                seconds = 0
        except (EOFError, ConnectionError):
            return False
        return True

    def _terminate(self, children: list[Child]) -> None:
        """Sends each child SIGTERM once it has started, and waits for all to end.

        If the fork server has gone, Linux has signalled them, and they save and end unwatched.
        """
        started = time.monotonic()
        signalled: set[int] = set()
        announced: set[int] = set()
        while any(child.exit_code is None for child in children):
            waited = time.monotonic() - started
            for pid, child in {child.pid: child for child in children if child.pid}.items():
                if pid not in signalled:
                    signalled.add(pid)
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGTERM)
                if waited > child.role.grace_seconds:
                    process.signal_group(pid, signal.SIGKILL)
                elif waited > _QUIET_SECONDS and child.role.loss and pid not in announced:
                    announced.add(pid)
                    log.warning("waiting for %s to save; Ctrl-C twice gives up", child.request.name)
            if not self._take_events(0.1):
                return

    def _warn_of_loss(self, child: Child) -> None:
        """Says what was lost, unless the child has stopped by itself and so has saved."""
        code = child.exit_code
        # A rank that loses another saves as it ends, just as one that is signalled does.
        lost_a_rank = child.gang and code == process.EXIT_NO_SERVER
        if child.role.loss is None or code in (0, process.EXIT_INTERRUPTED) or lost_a_rank:
            return
        request = child.request
        if code is None:
            log.warning("a second Ctrl-C cut %s short: %s", request.name, child.role.loss)
        else:
            ending = f"{request.name} {how_it_ended(code)} as it stopped"
            log.warning("%s, so %s; see %s", ending, child.role.loss, request.log)
