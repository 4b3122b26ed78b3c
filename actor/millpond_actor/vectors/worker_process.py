"""The far end of a `ProcessWorker`."""

import functools
import mmap
import os
import signal
import sys
import threading
from contextlib import closing, suppress
from multiprocessing.connection import Connection

import cloudpickle

from millpond_actor.vectors.board import Board
from millpond_actor.vectors.lanes import Failure, Group, Lane
from millpond_core.plugins import load_plugins
from millpond_core.spaces import Spaces


def serve(pipe: Connection, memory: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then closes us
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    plugins, pickled = pipe.recv()

    def make() -> Lane:
        load_plugins(plugins)
        lane: Lane = cloudpickle.loads(pickled)()
        return lane

    with closing(Group(make)) as group, suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            if method == "attach":
                spaces, lanes = Spaces.from_json(arguments[0]), arguments[1]
                group.attach(Board(spaces, lanes, functools.partial(mmap.mmap, memory)))
                continue
            results = group.call(method, arguments)
            try:
                answer = cloudpickle.dumps(results)
            except Exception as error:
                answer = cloudpickle.dumps(dict.fromkeys(results, Failure.of(error)))
            pipe.send_bytes(answer)


def _leave_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
