"""What runs inside the process of a `ProcessWorker`."""

import functools
import mmap
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection

import cloudpickle

from millpond_actor.vectors.failure import Failure
from millpond_actor.vectors.lanes import Lane, LaneGroup
from millpond_actor.vectors.shared_arrays import SharedArrays
from millpond_core.data.seeding import seed_globals
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.plugins import load_plugins


def serve(pipe: Connection, memory: int) -> None:
    """Answers the parent's calls until it closes `pipe`. `memory` is the shared arrays' file."""
    # Ctrl-C is for the parent, which then closes its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    plugins, pickled, seed = pipe.recv()

    @functools.cache
    def load() -> Callable[[], Lane]:
        load_plugins(plugins)
        make: Callable[[], Lane] = cloudpickle.loads(pickled)
        if seed is not None:
            # Torch is seeded only if it is imported, so this waits for the user's imports.
            seed_globals(seed)
        return make

    def make_lane() -> Lane:
        # Loading happens here, so that an error in it is reported as the lane's failure.
        return load()()

    with closing(LaneGroup(make_lane)) as group, suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            if method == "attach":
                spaces_json, lanes = arguments
                allocate = functools.partial(mmap.mmap, memory)
                group.attach(SharedArrays(Spaces.from_json(spaces_json), lanes, allocate))
                continue
            if method == "seed_globals":
                seed_globals(arguments)
                continue
            results = group.call(method, arguments)
            try:
                answer = cloudpickle.dumps(results)
            except Exception as error:
                answer = cloudpickle.dumps(dict.fromkeys(results, Failure.of(error)))
            pipe.send_bytes(answer)


def _exit_with_parent() -> None:
    """Ends the process when its stdin closes, as it does if the parent dies."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
