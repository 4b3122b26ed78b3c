"""One update, with what the learner does around the algorithm: statistics, counting and checks."""

import time
from contextlib import suppress
from typing import Any

import torch

from millpond_core.client.run import RunClient
from millpond_core.data.batch import Batch, real_steps
from millpond_core.data.chunk import UNSCALED_REWARD
from millpond_core.policies.base import PaddingAwarePolicy, Policy
from millpond_core.policies.networks.modes import own_copy
from millpond_core.tensors.transfer import start_copy_to_host
from millpond_learner import ranks
from millpond_learner.algorithms.base import Algorithm
from millpond_learner.algorithms.guard import Guard
from millpond_learner.batches.feeding import LearnerBatches
from millpond_learner.batches.mixing import MixedDatasets
from millpond_learner.batches.reward_scale import RewardScale
from millpond_learner.batches.stream import BatchStream
from millpond_learner.maths.batches import flattened, single_steps, whole_steps
from millpond_learner.ranks.distributed import agree_on_update, common_statistics
from millpond_learner.reporting.report import Update
from millpond_learner.settings import Job

_STOP = -1.0  # Rank 0 gives the other ranks this in place of the run's progress.


class Updater:
    """Makes updates one after another, and publishes the policy after each.

    The run's steps are those of the environment. For a table that serves each step once, they are
    the steps taken from it. For any other, they are the steps that it has stored. With no actors,
    they are the steps of the windows that were drawn.

    Args:
        so_far: The checkpoint's last line of metrics, which is empty in a new run.
    """

    def __init__(
        self,
        client: RunClient,
        job: Job,
        algorithm: Algorithm,
        guard: Guard,
        sampler: LearnerBatches,
        so_far: dict[str, Any],
    ) -> None:
        self._client = client
        self._job = job
        self._algorithm = algorithm
        self._guard = guard
        self._sampler = sampler
        self._batches = BatchStream(sampler, self._prepare, so_far.get("blocked_seconds", 0.0))
        self._counter = StepCounter(so_far.get("env_steps", 0))
        self._inserted_steps: int | None = None if so_far else 0
        self._shards_up = [True] * client.shards if client.shards > 1 else []
        moments = algorithm.policy.return_moments
        self._reward_scale = RewardScale(moments) if moments and not job.serves_once else None
        self._datasets = MixedDatasets(client, job, algorithm.policy)
        self._counts_draws = job.serves_once or job.run.is_offline
        self._is_first_batch = True
        self._steps_taken: list[torch.Tensor] = []  # It has a count for each batch of the update.
        self._last_arrival = 0.0  # This clock stands still while the learner compiles.

    def update(self) -> Update:
        """Trains, publishes, and returns what there is to report.

        Raises:
            StopIteration: The run has finished, so there are no more batches.
        """
        progress = min(self._counter.steps / self._job.run.steps, 1.0)
        metrics, skipped = self._train(ranks.total(progress))
        # It is read before the publish, so that it has no step that this lets actors take.
        status = self._sampler.status()
        policy_lag = self._sampler.policy_lag
        version = self._client.publish_ahead(self._guard.good_weights, name=self._job.name)
        table = status["tables"][self._job.learner.table]
        if not self._counts_draws:
            self._count_stored(table["inserted_steps"], list(status.get("shards", {}).values()))
        return Update(
            metrics=metrics,
            skipped=skipped,
            execution=self._algorithm._runner.execution,
            policy_version=version,
            env_steps=self._counter.steps,
            steps_per_second=self._counter.steps_per_second,
            blocked_seconds=self._batches.blocked_seconds,
            status=status,
            bottleneck=None if self._job.run.is_offline else table["bottleneck"] or None,
            policy_lag=policy_lag,
        )

    def follow(self) -> None:
        """Trains on a rank after the first, whenever that calls `update`, until it says to stop."""
        while (progress := ranks.total(0.0)) != _STOP:
            with suppress(StopIteration):
                self._train(progress)

    def stop_followers(self) -> None:
        ranks.total(_STOP)

    def _train(self, progress: float) -> tuple[dict[str, float], bool]:
        """Returns the update's metrics, and whether any of it was skipped."""
        self._is_first_batch = True
        self._steps_taken.clear()
        metrics = self._algorithm.update(self._batches, progress)
        skipped = self._guard.check(metrics)
        if self._counts_draws:
            # The guard has waited for the device, so the counts have arrived.
            steps = ranks.total(sum(map(int, self._steps_taken)))
            self._counter.add(int(steps), self._last_arrival)
        policy = self._algorithm.policy
        return agree_on_update(policy, metrics, self._job.learner.algorithm), skipped

    def _prepare(self, batch: Batch) -> Batch:
        self._last_arrival = time.monotonic() - self._algorithm._runner.seconds_compiling
        batch = self._datasets.as_in_the_run(batch, check=self._is_first_batch)
        if self._counts_draws:
            mask = batch.info.mask
            real = real_steps(batch) if mask.ndim > 1 else torch.ones_like(mask)
            self._steps_taken.append(start_copy_to_host(real.sum()))
        # An update on replayed steps draws many batches, and its first says enough about the data.
        if self._job.serves_once or self._is_first_batch:
            update_normalizers(self._algorithm.policy, batch)
        self._is_first_batch = False
        return self._reward_scale.apply(batch) if self._reward_scale else batch

    def _count_stored(self, inserted_steps: int, shards_up: list[bool]) -> None:
        before = inserted_steps if self._inserted_steps is None else self._inserted_steps
        if shards_up != self._shards_up:  # A shard's steps leave the total, or come back into it.
            before = inserted_steps
        self._inserted_steps = inserted_steps
        self._shards_up = shards_up
        # The total can fall, because a server that was killed counts on from its last snapshot.
        self._counter.add(max(inserted_steps - before, 0), self._last_arrival)


def sample_options(algorithm: Algorithm, job: Job) -> dict[str, Any]:
    """Returns the algorithm's keywords for `Client.sample`, with the fields that scale rewards."""
    options = algorithm.sample_options()
    if algorithm.policy.return_moments is None or job.run.is_offline or not options.get("fields"):
        return options
    fields = [*options["fields"], "discounted_return"]
    if "reward" in fields and not job.serves_once and job.policy.scale_rewards_when == "drawn":
        fields.append(UNSCALED_REWARD)
    return options | {"fields": fields}


def update_normalizers(policy: Policy, batch: Batch) -> None:
    """Shows a batch's steps, but not its padding, to the policy's running statistics.

    They move before the gradient steps, so that what is published is what was optimised.
    """
    batch = whole_steps(batch)
    steps = flattened(batch)
    with common_statistics(policy):
        if isinstance(policy, PaddingAwarePolicy):
            policy.observe(steps, real_steps(steps) if batch.info.mask.ndim > 1 else None)
        elif type(policy).observe is not Policy.observe:
            policy.observe(own_copy(single_steps(batch)))
        if policy.return_moments is not None and "discounted_return" in steps:
            policy.return_moments.update(steps["discounted_return"], steps.info.mask)


class StepCounter:
    """Counts a run's steps, and measures their rate from this process's first batch to its last."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.steps_per_second: float | None = None
        self._first: tuple[int, float] | None = None

    def add(self, steps: int, now: float) -> None:
        self.steps += steps
        self._first = self._first or (self.steps, now)
        first_steps, first_time = self._first
        if self.steps > first_steps and now > first_time:
            self.steps_per_second = (self.steps - first_steps) / (now - first_time)
