"""Lines of metrics as TensorBoard logs, if the tensorboard extra is installed."""

import importlib.util
import time
from pathlib import Path
from typing import Any

from millpond_core.tree import flatten

_SECONDS = 1.0
_SHOWN = ("mean_return", "steps_per_second", "fill_ratio", "policy_lag", "actors")
_GROUPS = ("figures", "dropped_steps")


class Board:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: Any = None
        if importlib.util.find_spec("tensorboard"):
            # Not in mid-run: a stop that cut this import short would break the last save.
            from torch.utils.tensorboard import SummaryWriter

            self._open = SummaryWriter
        self._writer: Any = None
        self._written_at, self._steps = -_SECONDS, -1

    def add(self, line: dict[str, Any], last: bool = False) -> None:
        """At most one a second, but for the last."""
        due = last or time.monotonic() >= self._written_at + _SECONDS
        if self._open and due and line["env_steps"] > self._steps:
            if self._writer is None:
                # What an earlier learner logged beyond its checkpoint is hidden.
                self._writer = self._open(self._folder, purge_step=line["env_steps"], flush_secs=10)
            self._written_at, self._steps = time.monotonic(), line["env_steps"]
            shown = {"run": {key: line[key] for key in _SHOWN}} | {
                key: line[key] for key in _GROUPS
            }
            for path, value in flatten(shown).items():
                if value is not None:
                    self._writer.add_scalar("/".join(path), value, self._steps)
        if last and self._writer:
            self._writer.close()
