"""The one thread that does all table work, so that the event loop only moves bytes."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from millpond_replay.sessions import log

T = TypeVar("T")
TICK_SECONDS = 0.05  # how late a timeout or a lease may be noticed


class Worker:
    """Runs jobs in order, and `after_each` after every job and every idle tick."""

    def __init__(self, after_each: Callable[[], None]) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._after_each = after_each
        self._busy: tuple[float, float | None] = (0.0, None)  # seconds, and since when if now
        self._thread = threading.Thread(target=self._run, name="millpond-tables", daemon=True)
        self._thread.start()

    @property
    def busy_seconds(self) -> float:
        seconds, since = self._busy
        return seconds if since is None else seconds + time.monotonic() - since

    def post(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def call(self, job: Callable[[], T]) -> Future[T]:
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
        self._jobs.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=TICK_SECONDS)
            except queue.Empty:
                job = tuple
            if job is None:
                return
            self._busy = self._busy[0], time.monotonic()
            try:
                job()
                self._after_each()
            except Exception:
                log.exception("table work failed")
            self._busy = self.busy_seconds, None
