"""Tells the watchdog whether an actor is inside a call to its environment, and counts failures."""

import logging
import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager

from millpond_core.errors import EnvError

log = logging.getLogger("millpond")

_HEALTHY_CHUNKS = 2  # The count of failures in a row resets once a vector has made this many.

# These are the places of the shared numbers.
_CALL_EDGES = 0  # It rises as a call starts and as it ends, so it is odd during one.
_FAILURES = 1
_FAILURES_IN_A_ROW = 2
_CHUNKS_SINCE_FAILURE = 3
_MAX_FAILURES = 4
_HANG_SECONDS = 5


class Heartbeat:
    """A few numbers in memory that the watchdog shares with each actor process that it forks.

    They outlive an actor that crashes or is killed. The actor calls its environment inside
    `with heartbeat:`.
    """

    def __init__(self) -> None:
        self._numbers = memoryview(mmap.mmap(-1, 64)).cast("d")

    def configure(self, max_failures: int, hang_seconds: float | None) -> None:
        """Sets the limits, which the actor learns from the run."""
        self._numbers[_MAX_FAILURES] = max_failures
        self._numbers[_HANG_SECONDS] = hang_seconds or float("inf")

    def __enter__(self) -> None:
        self._numbers[_CALL_EDGES] += 1

    def __exit__(self, *exception: object) -> None:
        self._numbers[_CALL_EDGES] += 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves any call that is under way, for a wait that the environment did not cause."""
        if self.call is None:
            yield
            return
        self._numbers[_CALL_EDGES] += 1
        try:
            yield
        finally:
            self._numbers[_CALL_EDGES] += 1

    @property
    def call(self) -> float | None:
        """A number that identifies the call that is under way, or None between calls."""
        edges = self._numbers[_CALL_EDGES]
        return edges if edges % 2 else None

    @property
    def hang_seconds(self) -> float:
        """How long one call may last before it counts as hung."""
        return self._numbers[_HANG_SECONDS]

    @property
    def failures(self) -> int:
        """How often the environment has failed in all."""
        return int(self._numbers[_FAILURES])

    def count_chunk(self) -> None:
        """Notes that the environment has made another good chunk."""
        self._numbers[_CHUNKS_SINCE_FAILURE] += 1
        if self._numbers[_CHUNKS_SINCE_FAILURE] >= _HEALTHY_CHUNKS:
            self._numbers[_FAILURES_IN_A_ROW] = 0

    def fail(self, cause: str) -> None:
        """Counts a failure of the environment, and waits longer after each one in a row.

        Raises:
            EnvError: There have been `max_failures` in a row.
        """
        numbers = self._numbers
        numbers[_CALL_EDGES] = 0  # A process that died inside a call never ended it.
        numbers[_CHUNKS_SINCE_FAILURE] = 0
        numbers[_FAILURES] += 1
        numbers[_FAILURES_IN_A_ROW] += 1
        count = int(numbers[_FAILURES_IN_A_ROW])
        if count >= numbers[_MAX_FAILURES]:
            raise EnvError(
                f"the environment failed {count} times in a row (actor.max_failures). "
                f"The last time: {cause}"
            )
        log.warning("rebuilding the environment, which failed: %s", cause)
        time.sleep(min(0.05 * 2 ** min(count, 10), 10))
