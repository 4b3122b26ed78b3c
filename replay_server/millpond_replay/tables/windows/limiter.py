"""Keeps a window table's samplers and writers in step."""

import math

from millpond_replay.tables.windows.settings import WindowSettings


class Limiter:
    """Each window that becomes ready past `min_size` earns `samples_per_insert` draws.

    Samplers may be `tolerance` draws ahead of that. Writers wait once samplers are more than that
    behind, and a chunk that is let in goes in whole, so its size cannot cause a deadlock.

    Attributes:
        added: How many windows have become ready, since the table was last empty.
        drawn: How many windows have been drawn, less those of batches that nobody used.
        written_off: Is taken off what samplers are owed. It cancels what a loaded dataset would
            earn, and after a clear it cancels the earlier draws. Shards also pass draws to each
            other through it, so that none comes to owe many.
        shards: How many servers share the table. Each counts its part of `min_size`.
        owed_elsewhere: What `owed` is on the other shards together, as a sampler last said.
        lacking_elsewhere: Likewise, what they lack of their parts of `min_size`.
        waits: How often it has begun to hold each side back.
    """

    def __init__(self, settings: WindowSettings) -> None:
        self.added = 0
        self.drawn = 0
        self.written_off = 0.0
        self.shards = 1
        self.owed_elsewhere = 0.0
        self.lacking_elsewhere: float | None = None
        self.waits = {"samplers": 0, "writers": 0}
        self._settings = settings
        self._tolerance = settings.tolerance or 0.0
        self._waiting: set[str] = set()

    def restart(self) -> None:
        """Counts from nothing, as in a new table."""
        self.added = 0
        self.written_off = -self.drawn

    def write_off(self) -> None:
        """Lets the windows so far earn no draws, so that writers need not wait for those."""
        self.written_off += max(self.owed(), 0.0)

    def expect(self, size: int) -> None:
        """Learns of a batch size. With no tolerance set, the largest size is the tolerance."""
        if self._settings.tolerance is None:
            self._tolerance = max(self._tolerance, size)

    def admits(self, promised: int = 0) -> bool:
        """Says whether a chunk may come, after `promised` steps that are on their way."""
        owed = self.owed(promised) + self.owed_elsewhere
        return self._count_wait("writers", owed <= self._tolerance)

    def allows(self, size: int) -> bool:
        """Says whether a batch of this size may be drawn."""
        return self._count_wait("samplers", self.waiting_for(size) is None)

    def waiting_for(self, size: int) -> str | None:
        """Says in words what a batch of this size has to wait for, if anything."""
        settings = self._settings
        added = self.added
        if self.lacking_elsewhere is not None:
            added = round(settings.min_size - self._lacking - self.lacking_elsewhere)
        if added < settings.min_size:
            return f"min_size = {settings.min_size} windows, and has had {added}"
        if (
            settings.samples_per_insert
            and size - self.owed() - self.owed_elsewhere > self._tolerance
        ):
            return (
                f"more steps: at samples_per_insert = {settings.samples_per_insert:g} it has "
                f"served {self.drawn} windows for {self.added - settings.min_size} past min_size"
            )
        return None

    def stock(self) -> dict[str, float]:
        """Returns this shard's terms of the sums that say whether a batch may be drawn."""
        tolerance = self._tolerance if self._settings.samples_per_insert else math.inf
        return {"spare": self.owed(), "tolerance": tolerance, "lacking": self._lacking}

    def holding_writers_for(self) -> str:
        """Says in words why writers wait."""
        return (
            f"samplers to catch up: at samples_per_insert = {self._settings.samples_per_insert:g} "
            f"they are {self.owed():.0f} draws behind, and the tolerance is {self._tolerance:g}"
        )

    def owed(self, promised: int = 0) -> float:
        """Returns the draws that have been earned and not made."""
        if (rate := self._settings.samples_per_insert) is None:
            return 0.0
        return (promised - self._lacking) * rate - self.drawn - self.written_off

    @property
    def _lacking(self) -> float:
        return self._settings.min_size / self.shards - self.added

    def _count_wait(self, side: str, free: bool) -> bool:
        if free:
            self._waiting.discard(side)
        elif side not in self._waiting:
            self._waiting.add(side)
            self.waits[side] += 1
        return free
