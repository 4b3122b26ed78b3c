"""Ends a rank that has lost another, whatever it is waiting for.

Torch notices a dead rank only inside a collective, and a frozen or unreachable one not even there.
So a thread of each rank exchanges heartbeats with the others, on connections of their own. If that
fails, the thread stops the main thread with SIGTERM, so that it unwinds and saves as for any stop.
"""

import signal
import socket
import threading
from contextlib import suppress
from datetime import timedelta

import torch
from torch import distributed
from torch.distributed import ProcessGroup

from millpond_core.errors import MillpondError, RankLostError
from millpond_core.system.stopping import STOP_SIGNALS, Terminated, saving
from millpond_learner.ranks.collectives import count, own
from millpond_learner.ranks.kill_timer import KillTimer

SILENCE_SECONDS = 15
"""A rank that sends no heartbeat for this long counts as lost."""
FROZEN_SECONDS = 20
"""One that stays frozen for this long is killed, so that whatever started it can restart it."""

_BEAT_SECONDS = 0.25
_GRACE_SECONDS = 2.0  # A main thread that is stopping by itself may have a better reason to give.
_UNUSED_TAG = 1

_lost = threading.Event()


def has_lost_one() -> bool:
    """Says whether it was the loss of another rank that interrupted the main thread."""
    return _lost.is_set()


class RankHeartbeat:
    """Watches the other ranks during a `with` block of the main thread. Every rank must make one.

    Raises:
        RankLostError: Another rank died, froze, was cut off, or left its block with an error.
    """

    def __init__(self) -> None:
        silence = timedelta(seconds=SILENCE_SECONDS)
        self._group: ProcessGroup = distributed.new_group(backend="gloo", timeout=silence)
        self._thread = threading.Thread(target=self._watch, name="millpond-heartbeat", daemon=True)
        self._leaving = threading.Event()
        self._signals, self._signals_in = socket.socketpair()
        self._signals_in.setblocking(False)

    def __enter__(self) -> None:
        # Python writes each signal's number here, even while the main thread is in a collective.
        signal.set_wakeup_fd(self._signals_in.fileno())
        self._thread.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # The thread must end before Python does, so a signal has to wait for that.
        with self._signals, self._signals_in, suppress(Terminated), saving(loss=None):
            if error is not None:
                _disconnect(self._group)
            self._leaving.set()
            self._thread.join()
            signal.set_wakeup_fd(-1)
        if has_lost_one() and isinstance(error, KeyboardInterrupt):
            if isinstance(error.__context__, MillpondError):  # It was on its way out with this.
                raise error.__context__ from None
            raise RankLostError(
                "lost another rank of this learner: it has ended, or has sent no heartbeat for "
                f"{SILENCE_SECONDS} s"
            ) from None

    def _watch(self) -> None:
        is_lost = False
        try:
            if self._beat():
                return
        except RuntimeError:
            is_lost = True
        if self._leaving.wait(_GRACE_SECONDS):
            return
        if is_lost:
            _lost.set()
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        # Python runs a signal's handler only once the collective that it is in has returned.
        assert distributed.group.WORLD
        _disconnect(distributed.group.WORLD)

    def _beat(self) -> bool:
        """Returns True once some rank has finished its work, and False after a stop signal."""
        with KillTimer() as timer:
            while not self._was_signalled():
                timer.set(FROZEN_SECONDS)
                has_finished = torch.tensor(int(self._leaving.wait(_BEAT_SECONDS)))
                distributed.all_reduce(has_finished, group=self._group)
                if has_finished:
                    return True
        return False

    def _was_signalled(self) -> bool:
        try:
            numbers = self._signals.recv(4096, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        return any(number in STOP_SIGNALS for number in numbers)


def _disconnect(group: ProcessGroup) -> None:
    """Makes the group's collectives fail, with those that another thread is waiting for."""
    # Gloo cannot abort, but it closes all of a group's connections when a receive times out.
    for rank in set(range(count())) - {own()}:
        with suppress(RuntimeError):
            group.recv([torch.zeros(1)], rank, _UNUSED_TAG).wait(timedelta(milliseconds=1))
    group.abort()  # This is for NCCL.
