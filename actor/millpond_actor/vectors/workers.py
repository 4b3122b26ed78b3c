"""Workers, which step a group of lanes in the caller's thread, in another, or in a process."""

import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol

import cloudpickle

from millpond_actor.vectors.failure import Failure
from millpond_actor.vectors.lanes import Arguments, Lane, LaneGroup
from millpond_actor.vectors.shared_arrays import SharedArrays
from millpond_core.errors import how_it_ended
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system import plugins

CLOSE_SECONDS = 5.0
"""How long workers get to close their lanes."""

_POLL_SECONDS = 0.5

# A worker process takes its parent's sys.path before it imports anything of Millpond's.
_BOOT = """
import sys
from multiprocessing.connection import Connection
pipe = Connection(int(sys.argv[1]))
sys.path[:] = pipe.recv()
from millpond_actor.vectors.worker_process import serve
serve(pipe, int(sys.argv[2]))
"""


class Worker(Protocol):
    """Holds a `LaneGroup`. Each `send` must be followed by one `receive`."""

    def send(self, method: str, arguments: Arguments) -> None:
        """Asks for a `LaneGroup.call`, without waiting for it."""

    def receive(self) -> dict[int, Any]:
        """Waits for that call, and returns each lane's result or `Failure`."""

    def attach(self, arrays: SharedArrays, spaces: Spaces) -> None:
        """Gives the lanes their rows of the shared arrays."""

    def stop(self) -> None:
        """Asks the worker to close its lanes and end."""

    def join(self, seconds: float) -> None:
        """Waits that long at most for it to end. A process that has not ended is killed."""


class InlineWorker:
    """Steps its lanes in the caller's thread, during `receive`, while the other workers run."""

    def __init__(self, make_lane: Callable[[], Lane]) -> None:
        self._group = LaneGroup(make_lane)

    def send(self, method: str, arguments: Arguments) -> None:
        self._request = method, arguments

    def receive(self) -> dict[int, Any]:
        return self._group.call(*self._request)

    def attach(self, arrays: SharedArrays, spaces: Spaces) -> None:
        self._group.attach(arrays)

    def stop(self) -> None:
        self._group.close()

    def join(self, seconds: float) -> None:
        pass


class ThreadWorker(InlineWorker):
    """Makes, steps and closes its lanes on one thread of its own, as graphics contexts need."""

    def __init__(self, make_lane: Callable[[], Lane]) -> None:
        super().__init__(make_lane)
        self._calls: queue.SimpleQueue[tuple[str, Arguments] | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[dict[int, Any]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="millpond-lanes", daemon=True)
        self._thread.start()

    def send(self, method: str, arguments: Arguments) -> None:
        self._calls.put((method, arguments))

    def receive(self) -> dict[int, Any]:
        return self._answers.get()

    def stop(self) -> None:
        self._calls.put(None)

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _serve(self) -> None:
        while call := self._calls.get():
            method, arguments = call
            try:
                self._answers.put(self._group.call(method, arguments))
            except BaseException as error:  # Without an answer, the caller would wait for ever.
                self._answers.put(dict.fromkeys(arguments, Failure.of(error)))
        self._group.close()


class ProcessWorker:
    """Steps its lanes in another process, which runs `worker_process.serve`.

    That is a fresh interpreter, because a child that is forked beside a gRPC channel hangs. The
    shared arrays are in the file whose descriptor is `memory`. All else is pickled, and goes over a
    socket pair that no other process has. `seed` is for the process's global random generators.
    """

    def __init__(self, make_lane: Callable[[], Lane], memory: int, seed: int | None) -> None:
        ours, theirs = socket.socketpair()
        self._pipe = Connection(ours.detach())
        self._asked_lanes: list[int] = []
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno()), str(memory)],
                # The process exits when its stdin closes, even from a step that hangs.
                stdin=subprocess.PIPE,
                pass_fds=(theirs.fileno(), memory),
            )
        self._post([os.path.abspath(entry) for entry in sys.path])  # noqa: PTH100
        self._post((plugins.loaded, cloudpickle.dumps(make_lane), seed))

    def send(self, method: str, arguments: Arguments) -> None:
        self._asked_lanes = list(arguments)
        self._post((method, arguments))

    def receive(self) -> dict[int, Any]:
        try:
            # A child of the simulator may hold the socket open after the worker has died.
            while not self._pipe.poll(_POLL_SECONDS):
                if self._process.poll() is not None:
                    raise EOFError
            results: dict[int, Any] = self._pipe.recv()
        except (EOFError, OSError):
            self.join(CLOSE_SECONDS)
            how = how_it_ended(self._process.returncode)
            lanes = self._asked_lanes
            summary = f"the process of lanes {lanes[0]} to {lanes[-1]} {how}"
            return dict.fromkeys(lanes, Failure(summary))
        return results

    def attach(self, arrays: SharedArrays, spaces: Spaces) -> None:
        self._post(("attach", (spaces.to_json(), len(arrays.outcomes))))

    def seed_globals(self, seed: int) -> None:
        self._post(("seed_globals", seed))

    def stop(self) -> None:
        self._pipe.close()

    def join(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self._process.kill()
        self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()

    def _post(self, message: object) -> None:
        with suppress(OSError):  # If the process has died, `receive` reports it.
            self._pipe.send_bytes(cloudpickle.dumps(message))
