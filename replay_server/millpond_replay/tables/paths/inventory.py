"""What a path table holds, and what it has counted."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from millpond_core.data.spec import Spec
from millpond_core.data.tree import KeyPath
from millpond_replay.tables.paths import scan
from millpond_replay.tables.paths.ready import ReadyQueue
from millpond_replay.tables.paths.scan import OpenLanes
from millpond_replay.tables.paths.settings import PathSettings
from millpond_replay.tables.paths.storage import StepStorage
from millpond_replay.tables.queue_store import QueueStore
from millpond_replay.tables.rows.base import PADDING


class PathInventory(QueueStore):
    """The part of `PathStore` that a snapshot saves, and that the status reports.

    Attributes:
        storage: The steps' fields. It exists once the table has had a chunk.
        steps: A `scan.STEP` for each slot.
        cells: A `scan.OPEN` for each open step.
        writers: The lanes of each writer that has not been ended.
        serial: The number for the next step that closes. It only rises.
    """

    settings: PathSettings
    storage: StepStorage

    def __init__(self, name: str, settings: PathSettings, spec: Spec | None = None) -> None:
        super().__init__(name, settings, spec)
        self.steps = np.zeros(1, scan.STEP)
        self.steps["version"][PADDING] = -1
        self.cells = np.zeros(1, scan.OPEN)
        self.writers: dict[Hashable, OpenLanes] = {}
        self.ready = ReadyQueue()
        self.serial = 0
        self.open = 0
        self.reserved = 0
        self.sampled = 0
        self.dropped = {"stale": 0, "writer_lost": 0, "server_lost": 0}
        self._last_lag = 0.0

    @property
    def held(self) -> int:
        return self.open + self.ready.steps + self.reserved

    @property
    def stored_bytes(self) -> int:
        return 0 if self.packed is None else self.storage.stored_bytes(self.held)

    @property
    def peak_rows(self) -> int:
        """The most rows of storage that any field has had in use at once."""
        return 0 if self.packed is None else self.storage.peak_rows

    def status(self) -> dict[str, Any]:
        return super().status() | {
            "open_steps": self.open,
            "ready_steps": self.ready.steps,
            "prefetched_steps": self.reserved,
            "sampled_steps": self.sampled,
            "dropped_steps": self.dropped,
            "policy_lag": self._last_lag,
        }

    def adopt(self, spec: Spec, ratio_of: Callable[[KeyPath], float]) -> None:
        self.storage = StepStorage(spec, self._backing(spec, ratio_of), self.settings.capacity)
        self.spec = spec
        self.packed = self.storage.backing.packed
