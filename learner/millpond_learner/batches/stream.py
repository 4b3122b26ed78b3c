"""The iterator that an algorithm takes its batches from."""

import time
from collections.abc import Callable
from typing import Any, Self

from millpond_core.client.sampler import Sampler
from millpond_core.data.batch import Batch
from millpond_learner import ranks


class BatchStream:
    """Passes a sampler's batches on, and measures how long the learner waits for them.

    Args:
        sampler: Where the batches come from.
        prepare: Is given each batch, and returns the one for the algorithm to get.
        blocked_seconds: How long the run had waited before it was resumed.

    Attributes:
        blocked_seconds: The total time spent waiting.
    """

    def __init__(
        self, sampler: Sampler, prepare: Callable[[Batch], Batch], blocked_seconds: float
    ) -> None:
        self._sampler = sampler
        self._prepare = prepare
        self.blocked_seconds = blocked_seconds

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        asked = time.monotonic()
        batch = next(self._sampler, None)
        # A rank that went on alone would wait for ever for the others' gradients.
        if ranks.total(batch is None) or batch is None:
            raise StopIteration
        self.blocked_seconds += time.monotonic() - asked
        return self._prepare(batch)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        self._sampler.update_priorities(keys, priorities)

    def update_fields(self, keys: Any, columns: Any) -> int:
        return self._sampler.update_fields(keys, columns)
