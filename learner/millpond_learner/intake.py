"""The batches that an algorithm takes, counted and shown to the policy on their way."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from millpond_core.batch import Batch
from millpond_core.client.client import Client
from millpond_core.policies.base import Policy
from millpond_learner.batches import single_steps


class Intake:
    def __init__(
        self, client: Client, batches: Iterator[Batch], policy: Policy, so_far: dict[str, Any]
    ) -> None:
        """`so_far` is the line of metrics that a checkpoint had, or empty."""
        self.steps: int = so_far.get("env_steps", 0)
        self.blocked_seconds: float = so_far.get("blocked_seconds", 0.0)
        self._connection, self._batches, self._policy = client._connection, batches, policy
        self._first: tuple[float, int] | None = None  # when, and how many steps
        self._last_at = 0.0
        self._asker = ThreadPoolExecutor(1, "millpond-status")
        self._status: Future[dict[str, Any]] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        asked = time.monotonic()
        batch = next(self._batches)
        self._last_at = time.monotonic()
        self._status = self._asker.submit(self._connection.status, brief=True)
        self.blocked_seconds += self._last_at - asked
        steps = single_steps(batch)
        self.steps += len(steps.info.mask)
        self._first = self._first or (self._last_at, self.steps)
        # Statistics move before the gradient steps, so what is published is what was optimised.
        self._policy.observe(steps)
        if self._policy.return_moments is not None and steps.info.mask.any():
            self._policy.return_moments.update(steps["discounted_return"][steps.info.mask])
        return batch

    def status(self) -> dict[str, Any]:
        """The server's, as of the last batch. It was fetched while the algorithm worked."""
        return self._status.result() if self._status else self._connection.status(brief=True)

    @property
    def steps_per_second(self) -> float | None:
        """From the first batch to the last; None until there are two."""
        if self._first is None or self.steps == self._first[1]:
            return None
        return (self.steps - self._first[1]) / (self._last_at - self._first[0])

    def close(self) -> None:
        self._asker.shutdown()
