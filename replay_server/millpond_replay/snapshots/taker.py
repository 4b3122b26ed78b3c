"""Takes snapshots. The table thread copies one frame at a time, and another thread writes it."""

import logging
import threading
import time
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path

from millpond_core.errors import MillpondError, ServerUnavailableError
from millpond_core.proto import replay_pb2 as pb
from millpond_replay.broker import Broker
from millpond_replay.snapshots.contents import capture
from millpond_replay.snapshots.folder import SnapshotFolder
from millpond_replay.snapshots.frames import Frame
from millpond_replay.worker import Worker

log = logging.getLogger("millpond")


class Taker:
    def __init__(
        self, folder: SnapshotFolder | None, broker: Broker, run: pb.Run, worker: Worker
    ) -> None:
        self.taken = self.failed = 0
        self.newest_at: float | None = None  # by the wall clock
        self._folder, self._broker, self._run, self._worker = folder, broker, run, worker
        self._lock, self._stopping = threading.Lock(), threading.Event()
        if folder and (seconds := broker.settings.snapshot_seconds):
            name = "millpond-snapshots"
            threading.Thread(target=self._repeat, args=(seconds,), name=name, daemon=True).start()

    def take(self, final: bool = False) -> Path:
        if self._folder is None:
            raise MillpondError("this server has no folder for snapshots: start it with --out")
        with self._lock, closing(self._frames(final)) as frames:
            started = time.time()
            try:
                path = self._folder.add(frames, final)
            except _StoppingError:
                raise
            except Exception as error:
                self.failed += 1
                reason = f"could not take a snapshot, so the last one stands: {error}"
                log.warning("%s", reason, exc_info=not isinstance(error, OSError | MillpondError))
                raise MillpondError(reason) from None
        self.taken, self.newest_at = self.taken + 1, started
        log.info("saved %s in %.1f s", path, time.time() - started)
        return path

    def close(self) -> None:
        """Gives up one that is under way, and takes the last. No call may be open."""
        self._stopping.set()
        if self._folder:
            self.take(final=True)

    def _frames(self, final: bool) -> Generator[Frame, None, None]:
        frames = capture(self._broker, self._run, final)
        try:
            while final or not self._stopping.is_set():
                if (frame := self._worker.call(lambda: next(frames, None)).result()) is None:
                    return
                yield frame
            raise _StoppingError("the replay server is stopping")
        finally:
            self._worker.post(frames.close)

    def _repeat(self, seconds: float) -> None:
        saved = None
        while not self._stopping.wait(seconds):
            if (state := self._activity()) != saved:
                with suppress(MillpondError):
                    self.take()
                    saved = state

    def _activity(self) -> object:
        """Equal as long as the server is idle."""
        figures = [feed.figures() for feed in self._broker.feeds.values()]
        counts = ("inserted_steps", "sampled_steps", "priority_updates")
        versions = [each.version for each in self._broker.policies.copy().values()]
        return versions, [each.get(count) for each in figures for count in counts]


class _StoppingError(ServerUnavailableError):
    pass
