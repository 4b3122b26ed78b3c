"""Where a group of lanes runs: in the caller's thread, in a thread of its own, or in a process."""

import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypeAlias

import cloudpickle

from millpond_actor.vectors.board import Board
from millpond_actor.vectors.lanes import Failure, Group, Lane
from millpond_core import plugins
from millpond_core.errors import how_it_ended
from millpond_core.spaces import Spaces

Arguments: TypeAlias = Mapping[int, tuple[Any, ...]]
CLOSE_SECONDS = 5.0
_BOOT = """
import sys
from multiprocessing.connection import Connection
pipe = Connection(int(sys.argv[1]))
sys.path[:] = pipe.recv()
from millpond_actor.vectors.worker_process import serve
serve(pipe, int(sys.argv[2]))
"""


class Worker(Protocol):
    """Each `send` is answered by one `receive`."""

    def send(self, method: str, arguments: Arguments) -> None: ...
    def receive(self) -> dict[int, Any]: ...
    def attach(self, board: Board, spaces: Spaces) -> None: ...
    def stop(self) -> None: ...
    def join(self, seconds: float) -> None: ...


class InlineWorker:
    def __init__(self, make: Callable[[], Lane]) -> None:
        self._group = Group(make)

    def send(self, method: str, arguments: Arguments) -> None:
        self._asked = method, arguments

    def receive(self) -> dict[int, Any]:
        return self._group.call(*self._asked)

    def attach(self, board: Board, spaces: Spaces) -> None:
        self._group.attach(board)

    def stop(self) -> None:
        self._group.close()

    def join(self, seconds: float) -> None:
        pass


class ThreadWorker(InlineWorker):
    """Its lanes are made, stepped and closed on the one thread, as graphics contexts need."""

    def __init__(self, make: Callable[[], Lane]) -> None:
        super().__init__(make)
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
            try:
                self._answers.put(self._group.call(*call))
            except BaseException as error:  # or the caller would wait for ever
                self._answers.put(dict.fromkeys(call[1], Failure.of(error)))
        self._group.close()


class ProcessWorker:
    """A fresh interpreter, since a child forked beside a gRPC channel hangs. The board is in the
    file `memory`; all else is pickled, over a socket pair that no other process has.
    """

    def __init__(self, make: Callable[[], Lane], memory: int) -> None:
        ours, theirs = socket.socketpair()
        self._pipe, self._asked = Connection(ours.detach()), list[int]()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno()), str(memory)],
                stdin=subprocess.PIPE,  # it leaves when this closes, even from a step that hangs
                pass_fds=(theirs.fileno(), memory),
            )
        self._post([os.path.abspath(entry) for entry in sys.path])  # noqa: PTH100
        self._post((plugins.loaded, cloudpickle.dumps(make)))

    def send(self, method: str, arguments: Arguments) -> None:
        self._asked = list(arguments)
        self._post((method, arguments))

    def receive(self) -> dict[int, Any]:
        try:
            # A helper that the simulator started may hold the far end open.
            while not self._pipe.poll(0.5):
                if self._process.poll() is not None:
                    raise EOFError
            results: dict[int, Any] = self._pipe.recv()
        except (EOFError, OSError):
            self.join(CLOSE_SECONDS)
            how, lanes = how_it_ended(self._process.returncode), self._asked
            summary = f"the process of lanes {lanes[0]} to {lanes[-1]} {how}"
            return dict.fromkeys(lanes, Failure(summary))
        return results

    def attach(self, board: Board, spaces: Spaces) -> None:
        self._post(("attach", (spaces.to_json(), len(board.outcomes))))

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
        with suppress(OSError):  # `receive` says what became of it
            self._pipe.send_bytes(cloudpickle.dumps(message))
