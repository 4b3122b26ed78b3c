"""Logs a run for TensorBoard, into the run's own folder."""

import json
import textwrap
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from millpond_core.system.run_folder import TENSORBOARD
from millpond_learner.trackers.base import Tracker


class TensorBoard(Tracker):
    """It writes each record itself, since `SummaryWriter`'s thread dies if the disk fails once."""

    _writer: Any = None

    def log(self, metrics: dict[str, float], steps: int) -> None:
        self._log(steps, *({"tag": tag, "simple_value": each} for tag, each in metrics.items()))

    def log_video(self, path: Path, steps: int) -> None:
        image = {"encoded_image_string": path.read_bytes()}
        self._log(steps, {"tag": "evaluation/video", "image": image})

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _log(self, steps: int, *values: dict[str, Any]) -> None:
        if self._writer is None:
            self._open(steps)
        self._write_event(step=steps, summary={"value": values})

    def _open(self, steps: int) -> None:
        folder = self.folder / TENSORBOARD
        folder.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.millpond.{time.time_ns()}"
        self._writer = RecordWriter((folder / name).open("wb", buffering=0))
        self._write_event(file_version="brain.Event:2")
        # This has TensorBoard hide what an earlier learner logged beyond its checkpoint.
        self._write_event(step=steps, session_log={"status": "START"})
        # Text is shown as Markdown, in which an indented block stays as it is.
        text = textwrap.indent(json.dumps(self.config, indent=2), "    ")
        tensor = {"dtype": "DT_STRING", "string_val": [text.encode()]}
        metadata = {"plugin_data": {"plugin_name": "text"}}
        self._log(steps, {"tag": "config", "tensor": tensor, "metadata": metadata})

    def _write_event(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
