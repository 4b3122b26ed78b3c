"""Setting up a command's process, and turning its outcome into an exit code."""

import atexit
import ctypes
import gc
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from millpond_core.errors import ConfigError, MillpondError, RankLostError, ServerUnavailableError
from millpond_core.system.stopping import unwind_on_stop_signals

EXIT_FAILURE = 1
EXIT_CONFIG = 2
EXIT_NO_SERVER = 3
EXIT_INTERRUPTED = 130
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

_EXIT_CODES = {
    ConfigError: EXIT_CONFIG,
    ServerUnavailableError: EXIT_NO_SERVER,
    RankLostError: EXIT_NO_SERVER,
}
# These come from glibc's malloc.h and Linux's prctl.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15


def run_to_exit(work: Callable[[], object]) -> None:
    """Runs a process's work. Our errors become a message and an exit code, with no traceback.

    SIGTERM and a closed terminal unwind the work as Ctrl-C does.
    """
    try:
        unwind_on_stop_signals()
        work()
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except MillpondError as error:
        print(*getattr(error, "__notes__", ()), f"error: {error}", sep="\n", file=sys.stderr)
        sys.exit(_EXIT_CODES.get(type(error), EXIT_FAILURE))


def prepare(threads: int | None) -> None:
    """Sets up threads, the allocator and the log. Call it before NumPy and torch are imported.

    Args:
        threads: The threads for arithmetic, unless the user's own variables set a number. None
            leaves torch its own choice, and gives NumPy one.
    """
    if threads is not None:
        count = os.environ.get("OMP_NUM_THREADS", str(threads))
        for name in THREAD_VARIABLES:
            os.environ.setdefault(name, count)
    # NumPy gets only the small products. Its idle threads would spin, and starve other processes.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # glibc otherwise maps and unmaps each large message, which costs more than sending it.
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    atexit.register(gc.freeze)  # Collecting torch's objects at the exit takes most of a second.
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("millpond").setLevel(logging.INFO)


def set_name(name: str) -> None:
    """Sets the name that `top` and `pgrep` show for this process, on Linux."""
    with suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def die_with_parent(by_signal: int) -> None:
    """Has Linux send this process that signal when its parent ends."""
    with suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, by_signal)


def signal_group(pid: int, number: int) -> None:
    """Sends a signal to the process group that `pid` leads, if it still exists."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)
