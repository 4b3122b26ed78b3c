"""A command run by `train`: the same command, but it does not outlive its parent."""

import json
import os
import signal
import sys
import threading
import time

from millpond.cli import main

PATH_VARIABLE = "_MILLPOND_PARENT_PATH"
GRACE_SECONDS = 5.0
SERVER_GRACE_SECONDS = 300.0  # for its last snapshot


def _leave_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # the parent never writes, so this returns when it has gone
    os.killpg(0, signal.SIGTERM)
    time.sleep(SERVER_GRACE_SECONDS if sys.argv[1] == "replay-server" else GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    # Plugins that the parent could import must be found here too.
    sys.path += [path for path in json.loads(os.environ[PATH_VARIABLE]) if path not in sys.path]
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    main()
