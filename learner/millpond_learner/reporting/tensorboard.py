"""Lines of metrics as TensorBoard logs, if the tensorboard extra is installed."""

import importlib.util
import math
import time
from pathlib import Path
from typing import Any

from millpond_core.data.tree import Tree, flatten

_INTERVAL_SECONDS = 1.0
_RUN_KEYS = ("mean_return", "mean_length", "steps_per_second", "fill_ratio", "policy_lag", "actors")
_GROUPS = ("figures", "dropped_steps", "info")


class TensorBoard:
    """Writes to `folder`. Without the extra it does nothing.

    It writes each record itself, because `SummaryWriter`'s thread dies if the disk fails it once.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._is_installed = importlib.util.find_spec("tensorboard") is not None
        if self._is_installed:
            # These are imported now, because a stop that cut them short would break the last save.
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.record_writer import RecordWriter

            self._event_class = Event
            self._writer_class = RecordWriter
        self._writer: Any = None
        self._written_at = -math.inf
        self._written_steps = -1
        self._has_purged = False

    def add(self, line: dict[str, Any], last: bool = False) -> None:
        """Logs at most one line a second. The `last` line is always logged, and closes the log."""
        is_due = last or time.monotonic() >= self._written_at + _INTERVAL_SECONDS
        if is_due and line["env_steps"] > self._written_steps:
            self._written_at = time.monotonic()
            self._written_steps = line["env_steps"]
            shown = {"run": {key: line.get(key) for key in _RUN_KEYS}}
            self.add_scalars(
                shown | {group: line.get(group) for group in _GROUPS}, line["env_steps"]
            )
        if last and self._writer:
            self._writer.close()
            self._writer = None

    def add_scalars(self, scalars: Tree, steps: int) -> None:
        """Logs nested numbers at once, except for those that are None."""
        if not self._is_installed:
            return
        if self._writer is None:
            self._open(steps)
        values = [
            {"tag": "/".join(path), "simple_value": value}
            for path, value in flatten(scalars).items()
            if value is not None
        ]
        self._write_event(step=steps, summary={"value": values})

    def _open(self, steps: int) -> None:
        self._folder.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.millpond.{time.time_ns()}"
        self._writer = self._writer_class((self._folder / name).open("wb", buffering=0))
        self._write_event(file_version="brain.Event:2")
        if not self._has_purged:
            # This has TensorBoard hide what an earlier learner logged beyond its checkpoint.
            self._write_event(step=steps, session_log={"status": "START"})
            self._has_purged = True

    def _write_event(self, **fields: Any) -> None:
        self._writer.write(self._event_class(wall_time=time.time(), **fields).SerializeToString())
