"""Whether an actor is inside a call to its environment, and how often that has failed."""

import logging
import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager

from millpond_core.errors import EnvError

log = logging.getLogger("millpond")
HEALTHY_CHUNKS = 2
"""A vector that has made this many chunks has shown that it can work."""
_CALLS, _FAILURES, _IN_A_ROW, _CHUNKS, _MOST_FAILURES, _HANG_SECONDS = range(6)


class Pulse:
    """Its numbers are shared with a process that is forked from this one, and outlive that."""

    def __init__(self) -> None:
        self._numbers = memoryview(mmap.mmap(-1, 64)).cast("d")

    def configure(self, max_failures: int, hang_seconds: float | None) -> None:
        self._numbers[_MOST_FAILURES] = max_failures
        self._numbers[_HANG_SECONDS] = hang_seconds or float("inf")

    def __enter__(self) -> None:
        self._numbers[_CALLS] += 1

    def __exit__(self, *exception: object) -> None:
        self._numbers[_CALLS] += 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a wait, inside a call, that is not the environment's doing."""
        inside = self.call is not None
        self._numbers[_CALLS] += inside
        try:
            yield
        finally:
            self._numbers[_CALLS] += inside

    @property
    def call(self) -> float | None:
        """The number of the call that is under way."""
        return calls if (calls := self._numbers[_CALLS]) % 2 else None

    @property
    def hang_seconds(self) -> float:
        return self._numbers[_HANG_SECONDS]

    @property
    def failures(self) -> int:
        return int(self._numbers[_FAILURES])

    def made_a_chunk(self) -> None:
        self._numbers[_CHUNKS] += 1
        if self._numbers[_CHUNKS] >= HEALTHY_CHUNKS:
            self._numbers[_IN_A_ROW] = 0

    def fail(self, cause: str) -> None:
        """Counts a failure, and waits a little. Raises if there have been too many in a row."""
        numbers = self._numbers
        numbers[_CALLS] = numbers[_CHUNKS] = 0
        numbers[_FAILURES] += 1
        numbers[_IN_A_ROW] += 1
        if (count := int(numbers[_IN_A_ROW])) >= numbers[_MOST_FAILURES]:
            raise EnvError(
                f"the environment failed {count} times in a row (actor.max_failures). "
                f"The last time: {cause}"
            )
        log.warning("rebuilding the environment, which failed: %s", cause)
        time.sleep(min(0.05 * 2 ** min(count, 10), 10))
