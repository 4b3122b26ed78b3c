"""Starts a learner's experiment trackers. None that fails or hangs can hold training up."""

import json
import logging
import threading
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from millpond.config.config import Config
from millpond.launch.helper_process import HelperEndedError, HelperProcess
from millpond.launch.user_code import UserCode
from millpond_core.errors import MillpondError
from millpond_core.system.activity import busy
from millpond_core.system.files import write_atomically
from millpond_core.system.run_folder import FORMAT_VERSION, TENSORBOARD, TRACKING
from millpond_learner.trackers.base import Tracker, is_installed, tracker_named

log = logging.getLogger("millpond")

ANSWER_SECONDS = 120.0
"""A tracker whose call takes longer has hung."""

_MOST_CALLS_KEPT = 10_000  # A tracker that falls hours behind loses its oldest calls.


@contextmanager
def open_trackers(config: Config, folder: Path, code: UserCode) -> Iterator[list[Tracker]]:
    """Yields those that the config names. TensorBoard is among them whenever it is installed."""
    others = [name for name in dict.fromkeys(config.run.trackers) if name != TENSORBOARD]
    run = folder.resolve(), _run_id(folder) if others else "", config.to_sections()
    with ExitStack() as stack:
        trackers = [_TrackerProcess(name, replace(code, library=None), *run) for name in others]
        local = [tracker_named(TENSORBOARD)(*run)] if is_installed(TENSORBOARD) else []
        yield [stack.enter_context(closing(each)) for each in (*trackers, *local)]


def _run_id(folder: Path) -> str:
    """Returns the name by which trackers know the run, and makes one if it has none."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return uuid.UUID(json.loads((folder / TRACKING).read_bytes())["run_id"]).hex
    record = {"format": FORMAT_VERSION, "run_id": uuid.uuid4().hex}
    with suppress(OSError):  # The learner reports a folder that it cannot write to.
        write_atomically(folder / TRACKING, json.dumps(record).encode())
    return str(record["run_id"])


class _TrackerProcess(Tracker):
    """Queues its calls, which a thread passes on to the named tracker in a process of its own."""

    def __init__(
        self, name: str, code: UserCode, folder: Path, run_id: str, config: dict[str, Any]
    ) -> None:
        super().__init__(folder, run_id, config)
        self._name = name
        self._process = HelperProcess("tracker", code, partial(_make, name, folder, run_id, config))
        self._calls: deque[tuple[Any, ...]] = deque(maxlen=_MOST_CALLS_KEPT)
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._pass_on, name="millpond-tracker", daemon=True)
        self._thread.start()

    def log(self, metrics: dict[str, float], steps: int) -> None:
        self._queue("log", metrics, steps)

    def log_video(self, path: Path, steps: int) -> None:
        self._queue("log_video", path.resolve(), steps)

    def close(self) -> None:
        self._queue("close")
        try:
            with busy(f'waiting for the tracker "{self._name}" to finish'):
                self._thread.join()
        finally:
            self._process.kill()

    def _queue(self, *call: Any) -> None:
        with self._changed:
            self._calls.append(call)
            self._changed.notify()

    def _pass_on(self) -> None:
        method, has_warned = "", False
        while method != "close":
            with self._changed:
                self._changed.wait_for(lambda: self._calls)
                method, *arguments = self._calls.popleft()
            try:
                self._process.call(method, *arguments, seconds=ANSWER_SECONDS)
            except MillpondError as error:
                has_ended = isinstance(error, HelperEndedError)
                if has_ended or not has_warned:
                    outcome = "is given up" if has_ended else "the run goes on"
                    log.warning('the tracker "%s" failed, and %s: %s', self._name, outcome, error)
                has_warned = True
                if has_ended:
                    return


def _make(name: str, folder: Path, run_id: str, config: dict[str, Any], fail: object) -> Tracker:
    return tracker_named(name)(folder, run_id, config)
