"""Holds samplers and writers in step."""

from millpond_replay.settings import WindowSettings


class Limiter:
    """Each window that becomes ready past `min_size` earns `samples_per_insert` draws.

    Samplers may be `tolerance` draws ahead of that. Writers wait once samplers are more than that
    behind, and a chunk that is let in goes in whole, so its size cannot cause a deadlock.
    """

    def __init__(self, settings: WindowSettings) -> None:
        self.added = self.drawn = 0
        self.waits = {"samplers": 0, "writers": 0}
        self._settings, self._tolerance = settings, settings.tolerance or 0.0
        self._waiting: set[str] = set()

    def expect(self, size: int) -> None:
        """A table with no tolerance of its own has that of its largest batch."""
        if self._settings.tolerance is None:
            self._tolerance = max(self._tolerance, size)

    def admits(self, promised: int = 0) -> bool:
        """Whether a chunk may come, after `promised` steps that are on their way."""
        return self._note("writers", self._owed(promised) <= self._tolerance)

    def allows(self, size: int) -> bool:
        return self._note("samplers", self.waiting_for(size) is None)

    def waiting_for(self, size: int) -> str | None:
        settings = self._settings
        if self.added < settings.min_size:
            return f"min_size = {settings.min_size} windows, and has had {self.added}"
        if settings.samples_per_insert and size - self._owed() > self._tolerance:
            return (
                f"more steps: at samples_per_insert = {settings.samples_per_insert:g} it has "
                f"served {self.drawn} windows for {self.added - settings.min_size} past min_size"
            )
        return None

    def _owed(self, promised: int = 0) -> float:
        if (rate := self._settings.samples_per_insert) is None:
            return 0.0
        return (self.added + promised - self._settings.min_size) * rate - self.drawn

    def _note(self, side: str, free: bool) -> bool:
        if free:
            self._waiting.discard(side)
        elif side not in self._waiting:
            self._waiting.add(side)
            self.waits[side] += 1
        return free
