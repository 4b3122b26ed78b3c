"""The parent of the services of `train`. It imports torch once, and forks each of them.

It takes orders as lines of JSON on its input, and answers with each child's id, and later with its
exit code. When its input closes, `train` has gone, and it stops whatever is left.
"""

import gc
import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from typing import Any

from millpond import process

PATH_VARIABLE = "_MILLPOND_PARENT_PATH"
GRACE_SECONDS = 5.0
SERVER_GRACE_SECONDS = 300.0  # for its last snapshot
_POLL_SECONDS = 0.02


def signal_group(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def _serve() -> dict[str, Any]:
    """Returns only in a child, with its order."""
    graces, unread, left_at = dict[int, float](), b"", None
    while graces or left_at is None:
        if left_at is not None:
            time.sleep(_POLL_SECONDS)
            for pid in (pid for pid, grace in graces.items() if time.monotonic() > left_at + grace):
                signal_group(pid, signal.SIGKILL)
        elif select.select([0], [], [], _POLL_SECONDS)[0]:
            if not (data := os.read(0, 1 << 16)):
                left_at = time.monotonic()
                for pid in graces:
                    signal_group(pid, signal.SIGTERM)
            *lines, unread = (unread + data).split(b"\n")
            for order in map(json.loads, lines):
                if (pid := os.fork()) == 0:
                    return dict(order)
                with suppress(OSError):
                    os.setpgid(pid, pid)  # a group of whatever processes an environment starts
                graces[pid] = order["grace"]
                _tell(order["name"], pid, None)
        while graces and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            signal_group(ended[0], signal.SIGKILL)
            del graces[ended[0]]
            _tell(None, ended[0], os.waitstatus_to_exitcode(ended[1]))
    os._exit(0)


def _tell(name: str | None, pid: int, code: int | None) -> None:
    with suppress(BrokenPipeError):
        os.write(1, json.dumps([name, pid, code]).encode() + b"\n")


def _become(order: dict[str, Any]) -> None:
    os.setpgid(0, 0)
    log = os.open(order["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    for descriptor, file in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
        os.dup2(file, descriptor)
    process.set_name(order["name"])
    process.die_with_parent(signal.SIGTERM)
    sys.argv[1:] = order["arguments"]


def main() -> None:
    # Plugins that `train` could import must be found here too.
    sys.path += [path for path in json.loads(os.environ[PATH_VARIABLE]) if path not in sys.path]
    process.prepare(threads=1)
    gc.disable()  # it would find nothing in what is imported, and slow that down
    # None of these may start a thread, open a channel or touch a GPU.
    import numpy as np
    import torch

    import millpond_core.client.client  # noqa: F401
    from millpond import cli

    gc.freeze()
    gc.enable()
    order = _serve()
    _become(order)
    np.random.seed()
    torch.set_num_threads(order["threads"])
    cli.main()


if __name__ == "__main__":
    main()
