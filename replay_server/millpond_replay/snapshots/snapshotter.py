"""Takes snapshots. The table thread copies one frame at a time, and another thread writes it."""

import copy
import logging
import threading
import time
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path

from millpond_core.errors import MillpondError, ServerUnavailableError
from millpond_replay.flow.broker import Broker
from millpond_replay.flow.table_thread import TableThread
from millpond_replay.snapshots.contents import capture
from millpond_replay.snapshots.folder import SnapshotFolder
from millpond_replay.tables.frames import Frame

log = logging.getLogger("millpond")


class _StoppingError(ServerUnavailableError):
    """A snapshot was given up because the server is stopping. That is no failure."""


class Snapshotter:
    """Takes a snapshot when asked, on a timer, and as it closes. With no folder it takes none.

    Attributes:
        taken: How many it has taken.
        failed: How many it has had to give up.
        newest_at: When the newest one began, by the wall clock, if there is one.
    """

    def __init__(
        self,
        folder: SnapshotFolder | None,
        broker: Broker,
        table_thread: TableThread,
        newest_at: float | None,
    ) -> None:
        self.taken = 0
        self.failed = 0
        self.newest_at = newest_at
        self._folder = folder
        self._broker = broker
        self._table_thread = table_thread
        self._one_at_a_time = threading.Lock()
        self._stopping = threading.Event()
        if folder and broker.settings.snapshot_seconds:
            threading.Thread(target=self._repeat, name="millpond-snapshots", daemon=True).start()

    def take(self, final: bool = False) -> Path:
        """Writes a snapshot on the caller's thread, and returns its path."""
        if self._folder is None:
            raise MillpondError("this server has no folder for snapshots: start it with --out")
        with self._one_at_a_time, closing(self._frames(final)) as frames:
            started = time.time()
            try:
                path = self._folder.add(frames, final)
            except _StoppingError:
                raise
            except Exception as error:
                self.failed += 1
                cause = self._folder.explain(error)
                reason = f"could not take a snapshot, so the last one stands: {cause}"
                log.warning("%s", reason, exc_info=not isinstance(error, OSError | MillpondError))
                raise MillpondError(reason) from None
        self.taken += 1
        self.newest_at = started
        log.info("saved %s in %.1f s", path, time.time() - started)
        return path

    def close(self) -> None:
        """Gives up a snapshot that is under way, and takes the final one. No call may be open."""
        self._stopping.set()
        if self._folder:
            self.take(final=True)

    def _frames(self, final: bool) -> Generator[Frame, None, None]:
        """Yields the frames of `capture`, each of which is made on the table thread."""
        frames = capture(self._broker, final)
        try:
            while final or not self._stopping.is_set():
                frame = self._table_thread.call(lambda: next(frames, None)).result()
                if frame is None:
                    return
                yield frame
            raise _StoppingError("the replay server is stopping")
        finally:
            self._table_thread.post(frames.close)

    def _repeat(self) -> None:
        saved_activity = None
        while not self._stopping.wait(self._broker.settings.snapshot_seconds):
            activity = self._table_thread.call(self._activity).result()
            if activity != saved_activity:
                with suppress(MillpondError):
                    self.take()
                    saved_activity = activity

    def _activity(self) -> object:
        """Returns a value that stays equal for as long as nothing that is saved changes."""
        run = self._broker.run
        versions = [each.version for each in run.policies.newest().values()]
        tables = [feed.store.status() for feed in self._broker.feeds.values()]
        return copy.deepcopy((run.info, run.reserved_seeds, versions, tables))
