"""What a window table holds, and what it has counted."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from millpond_core.data.spec import Spec
from millpond_replay.tables.draw_store import DrawStore
from millpond_replay.tables.scorers.settings import EVENT, RING
from millpond_replay.tables.windows.contents import Contents
from millpond_replay.tables.windows.copying import RingCopy
from millpond_replay.tables.windows.keys import Keys
from millpond_replay.tables.windows.limiter import Limiter
from millpond_replay.tables.windows.settings import WindowSettings


class WindowInventory(DrawStore):
    """The part of `WindowStore` that a snapshot saves, and that the status reports.

    Args:
        marks: Those of the table's scorer, or None if it has no scorer.

    Attributes:
        contents: The steps, priorities and archives. It exists once the table has had a chunk.
        sources: The names of what a window can be drawn from: the ring, events, and each archive.
        served: The windows served so far, by source.
        ring_copy: The copy that a snapshot is making of the ring, while one is under way.
    """

    settings: WindowSettings

    def __init__(
        self, name: str, settings: WindowSettings, spec: Spec | None, marks: Sequence[str] | None
    ) -> None:
        super().__init__(name, settings, spec)
        self._marks = tuple(marks or ())
        self.sources = (RING,) if marks is None else (RING, EVENT, *marks)
        self.keys = Keys()
        self.limiter = Limiter(settings)
        self.generator = np.random.default_rng(settings.seed)
        self.served = dict.fromkeys(self.sources, 0)
        self.updates = 0
        self.stale_updates = 0
        self.field_updates = 0
        self.stale_field_updates = 0
        self.ring_copy: RingCopy | None = None
        self.contents: Contents | None = None

    @property
    def held(self) -> int:
        return self.inserted - self.oldest

    @property
    def oldest(self) -> int:
        """The number of the oldest step that it holds."""
        return self.contents.ring.oldest if self.contents else 0

    @property
    def stored_bytes(self) -> int:
        return self.contents.stored_bytes(self.held) if self.contents else 0

    @property
    def peak_next_rows(self) -> int:
        """The most values that any next_X has had to store at once."""
        return self.contents.ring.peak_next_rows if self.contents else 0

    def status(self) -> dict[str, Any]:
        contents = self.contents
        ready = contents.index.ready if contents else 0
        archives = contents.archives if contents else {}
        fills = {mark: archive.held / archive.capacity for mark, archive in archives.items()}
        return super().status() | {
            "open_steps": max(self.held - ready, 0),
            "ready_steps": ready,
            "sampled_steps": sum(self.served.values()) * self.settings.window,
            "served_windows": self.served,
            "archive_fill_ratio": dict.fromkeys(self._marks, 0.0) | fills,
            "marked_windows": contents.marked if contents else dict.fromkeys(self._marks, 0),
            "priority_updates": self.updates,
            "stale_updates": self.stale_updates,
            "field_updates": self.field_updates,
            "stale_field_updates": self.stale_field_updates,
            "limiter_waits": self.limiter.waits,
            "unscored_windows": contents.unscored if contents else 0,
        }
