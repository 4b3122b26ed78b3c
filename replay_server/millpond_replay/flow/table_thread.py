"""The one thread that does all table work, so that nothing in a table needs a lock."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

T = TypeVar("T")
log = logging.getLogger("millpond")

TICK_SECONDS = 0.05
"""How late a timeout, or the end of a lease, may be noticed."""


class _Busy(NamedTuple):
    """The seconds of work that is done, and when the job that is under way began."""

    seconds: float
    since: float | None = None


class TableThread:
    """Runs jobs in order, and calls `pump` after every job and every idle tick.

    `pump` returns whether it has left work undone. If so it is called again without a pause, but
    only after all the jobs that have queued up meanwhile.
    """

    def __init__(self, pump: Callable[[], bool]) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._pump = pump
        self._busy = _Busy(0.0)  # It is replaced whole, since other threads read it.
        self._thread = threading.Thread(target=self._run, name="millpond-tables", daemon=True)
        self._thread.start()

    @property
    def busy_seconds(self) -> float:
        """The time that it has spent working, the present job included."""
        seconds, since = self._busy
        return seconds if since is None else seconds + time.monotonic() - since

    def post(self, job: Callable[[], object]) -> None:
        """Queues a job, and does not wait for it."""
        self._jobs.put(job)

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
        self._jobs.put(None)
        self._thread.join()

    def _run(self) -> None:
        has_work_left = False
        while True:
            for _ in range(self._jobs.qsize() if has_work_left else 1):
                if (job := self._next_job()) is None:
                    return
                self._work_on(job)
            has_work_left = bool(self._work_on(self._pump))

    def _next_job(self) -> Callable[[], object] | None:
        try:
            return self._jobs.get(timeout=TICK_SECONDS)
        except queue.Empty:
            return _nothing

    def _work_on(self, job: Callable[[], object]) -> object:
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
