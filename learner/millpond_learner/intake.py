"""The batches that an algorithm takes, counted and shown to the policy on their way."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from millpond_core.batch import Batch, WindowInfo
from millpond_core.client.client import Client
from millpond_core.client.sampler import Sampler
from millpond_core.policies.base import Policy
from millpond_learner.batches import single_steps


class Intake:
    """`steps` counts steps of the environment: those taken from a path table, or those that a
    window table has stored, since it serves each any number of times.
    """

    def __init__(
        self, client: Client, batches: Sampler, policy: Policy, so_far: dict[str, Any]
    ) -> None:
        """`so_far` is the line of metrics that a checkpoint had, or empty."""
        self.steps: int = so_far.get("env_steps", 0)
        self.blocked_seconds: float = so_far.get("blocked_seconds", 0.0)
        self._connection, self._batches, self._policy = client._connection, batches, policy
        self._inserted: int | None = None if so_far else 0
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
        self.blocked_seconds += self._last_at - asked
        of_windows = isinstance(batch.info, WindowInfo)
        if of_windows and self._status:
            return batch  # an update takes many, and its first says enough of the data
        self._status = self._asker.submit(self._connection.status, brief=True)
        steps = single_steps(batch)
        if not of_windows:
            self._count(len(steps.info.mask))
        # Statistics move before the gradient steps, so what is published is what was optimised.
        self._policy.observe(steps)
        if self._policy.return_moments is not None and steps.info.mask.any():
            self._policy.return_moments.update(steps["discounted_return"][steps.info.mask])
        return batch

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        self._batches.update_priorities(keys, priorities)

    def end_update(self, table: str) -> dict[str, Any]:
        """The server's status, which was fetched while the algorithm worked."""
        status = self._status.result() if self._status else self._connection.status(brief=True)
        self._status, figures = None, status["tables"][table]
        if figures["kind"] == "window":
            before, self._inserted = self._inserted, figures["inserted_steps"]
            # A server that was killed counts on from its last snapshot.
            self._count(0 if before is None else max(figures["inserted_steps"] - before, 0))
        return status

    @property
    def steps_per_second(self) -> float | None:
        """From the first batch to the last; None until there are two."""
        if self._first is None or self.steps == self._first[1]:
            return None
        return (self.steps - self._first[1]) / (self._last_at - self._first[0])

    def close(self) -> None:
        self._asker.shutdown(wait=False)  # it may be waiting for a server that has gone

    def _count(self, steps: int) -> None:
        self.steps += steps
        self._first = self._first or (self._last_at, self.steps)
