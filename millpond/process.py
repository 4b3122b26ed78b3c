"""Setting up a service's process. This must run before NumPy and torch are imported."""

import atexit
import ctypes
import gc
import logging
import os
import signal
import sys
from contextlib import suppress
from types import FrameType
from typing import NoReturn

EXIT_FAILURE, EXIT_CONFIG, EXIT_NO_SERVER, EXIT_INTERRUPTED = 1, 2, 3, 130
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def prepare(threads: int | None) -> None:
    """`threads` gives way to variables that the user has set; None leaves the count to torch."""
    if threads is not None:
        count = os.environ.get("OMP_NUM_THREADS", str(threads))
        for name in THREAD_VARIABLES:
            os.environ.setdefault(name, count)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # glibc otherwise maps and unmaps each large message, which costs more than sending it.
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    atexit.register(gc.freeze)  # collecting torch's objects at the exit takes most of a second
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("millpond").setLevel(logging.INFO)


def set_name(name: str) -> None:
    """As `top` and `pgrep` show it."""
    with suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def die_with_parent(by_signal: int) -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, by_signal)


def stop_on_signals() -> None:
    """Makes SIGTERM and a closed terminal unwind as Ctrl-C does."""

    def interrupt(number: int, frame: FrameType | None) -> NoReturn:
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, interrupt)
