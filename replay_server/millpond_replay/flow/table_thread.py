"""The one thread that does all table work, so that nothing in a table needs a lock."""

import logging
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from millpond_core.system.scheduling import schedule_as_batch_work

T = TypeVar("T")
_Job: TypeAlias = Callable[[], object]
log = logging.getLogger("millpond")

TICK_SECONDS = 0.05
"""How late a timeout, or the end of a lease, may be noticed."""

# A busy table thread lets go of the GIL often, but takes it back before another thread has woken.
# So after this much work it rests for a moment, or the event loop could wait for most of a second.
_SECONDS_BETWEEN_RESTS = 0.01
_REST_SECONDS = 0.0001


class _Busy(NamedTuple):
    """The seconds of work that is done, and when the job that is under way began."""

    seconds: float
    since: float | None = None


class TableThread:
    """Runs jobs in order, and calls `pump` after every job and every idle tick.

    A job comes from another thread, or from a file that is watched and has become readable.

    `pump` returns whether it has left work undone. If so it is called again without a pause, but
    only after all the jobs that have queued up meanwhile.

    Attributes:
        working: It is held during all work. Another thread that holds it may do table work itself.
    """

    def __init__(self, pump: Callable[[], bool]) -> None:
        self.working = threading.Lock()
        self._jobs: deque[_Job | None] = deque()
        self._is_asleep = False
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._files = selectors.DefaultSelector()
        self._files.register(self._bell, selectors.EVENT_READ, partial(self._bell.recv, 4096))
        self._pump = pump
        self._busy = _Busy(0.0)  # It is replaced whole, since other threads read it.
        self._busy_at_last_rest = 0.0
        self._thread = threading.Thread(target=self._run, name="millpond-tables", daemon=True)
        self._thread.start()

    @property
    def busy_seconds(self) -> float:
        """The time that it has spent working, the present job included."""
        seconds, since = self._busy
        return seconds if since is None else seconds + time.monotonic() - since

    def post(self, job: _Job | None) -> None:
        """Queues a job, and does not wait for it. None stops the thread."""
        self._jobs.append(job)
        if self._is_asleep:
            self._is_asleep = False
            with suppress(OSError):  # The thread is about to wake anyway, or has stopped.
                self._bell_push.send(b"!")

    def watch(self, file: Any, job: _Job) -> None:
        """Runs a job whenever a file is readable. Only jobs may call this and `unwatch`."""
        self._files.register(file, selectors.EVENT_READ, job)

    def unwatch(self, file: Any) -> None:
        with suppress(KeyError, ValueError):
            self._files.unregister(file)

    def wake(self) -> None:
        """Has `pump` called soon."""
        self.post(_nothing)

    def call(self, job: Callable[[], T]) -> Future[T]:
        """Queues a job, and returns a future of its result."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

        self.post(run)
        return future

    def close(self) -> None:
        """Runs the jobs that are queued, and stops."""
        self.post(None)
        self._thread.join()
        for file in (self._files, self._bell, self._bell_push):
            file.close()

    def _run(self) -> None:
        schedule_as_batch_work()
        has_work_left = False
        while True:
            due: deque[_Job | None] = deque(self._jobs_of_files(may_sleep=not has_work_left))
            for _ in range(len(self._jobs)):
                due.append(self._jobs.popleft())
            while due:
                if (job := due.popleft()) is None:
                    return
                self._work_on(job)
                # Pumping before the next job stores this one's chunks while they are in the cache.
                if due and not has_work_left:
                    has_work_left = bool(self._work_on(self._pump))
                self._rest_if_it_is_time()
            has_work_left = bool(self._work_on(self._pump))
            self._rest_if_it_is_time()

    def _rest_if_it_is_time(self) -> None:
        if self._busy.seconds > self._busy_at_last_rest + _SECONDS_BETWEEN_RESTS:
            self._busy_at_last_rest = self._busy.seconds
            time.sleep(_REST_SECONDS)

    def _jobs_of_files(self, may_sleep: bool) -> list[_Job]:
        """Returns the jobs of the files that are readable. With no work, it waits up to a tick."""
        if self._jobs and len(self._files.get_map()) == 1:
            return []
        # The flag goes up before the queue is looked at, so a job that comes later rings the bell.
        self._is_asleep = may_sleep
        readable = self._files.select(TICK_SECONDS if may_sleep and not self._jobs else 0)
        self._is_asleep = False
        return [file.data for file, _ in readable]

    def _work_on(self, job: _Job) -> object:
        with self.working:
            self._busy = _Busy(self._busy.seconds, since=time.monotonic())
            try:
                return job()
            except Exception:
                log.exception("table work failed")
                return None
            finally:
                self._busy = _Busy(self.busy_seconds)


def _nothing() -> None:
    pass
