"""Opens a learner's stream of batches, of which each rank gets its part.

It also decides which of the server's answers the learner can go on without.
"""

from typing import Any

import torch

from millpond_core.client.frameworks import Undelivered
from millpond_core.client.learner_sampler import LearnerSampler
from millpond_core.client.run import RunClient
from millpond_core.client.sampler import Sampler
from millpond_core.data.batch import Batch, FlatBatch
from millpond_core.data.priorities import refuse_priorities
from millpond_core.errors import ConfigError
from millpond_core.system.settings import DEFAULT_PREFETCH
from millpond_core.tensors.convert import as_tensors, batch_on_device
from millpond_learner import ranks
from millpond_learner.algorithms.base import Algorithm
from millpond_learner.algorithms.impala import IMPALA
from millpond_learner.algorithms.ppo import PPO
from millpond_learner.settings import Job, OffPolicySettings


def hides_a_slow_link(client: RunClient, job: Job) -> bool:
    """Tells whether the server is far away, and the settings let the learner wait for no answer."""
    is_allowed = job.learner.prefetch > DEFAULT_PREFETCH or not job.serves_once
    return is_allowed and client.has_a_slow_link


def promise_publishes_if_safe(client: RunClient, job: Job, algorithm: Algorithm) -> None:
    """Has `open_batches` give a learner of paths a `LearnerSampler`, if it can have one.

    With that, it gets each batch while it trains on the one before.
    The table grants such a batch on the promise of one publish for each batch. PPO and IMPALA keep
    that promise. For any other algorithm, raising `prefetch` on a slow link is taken as making it.
    """
    is_alone = ranks.count() == 1 and client.shards == 1
    takes_one_batch = isinstance(algorithm, PPO | IMPALA) and type(algorithm).update is PPO.update
    keeps_promise = takes_one_batch or hides_a_slow_link(client, job)
    if not (job.serves_once and is_alone and keeps_promise):
        return
    if client.describe(job.learner.table)["settings"].get("policy") == job.name:
        client.promise_a_publish_per_batch(job.learner.table, job.name)


def may_publish_ahead(client: RunClient, job: Job, sampler: Sampler) -> bool:
    """Tells whether the learner may go on to its next batch before a publish has been answered.

    A table that limits lag must know a new version before it counts the next batch.
    Only a `LearnerSampler` sees to that itself.
    """
    if not job.serves_once or type(sampler) is LearnerSampler:
        return True
    if not hides_a_slow_link(client, job):
        return False
    table = client.describe(job.learner.table)["settings"]
    return table.get("max_lag") is None or table.get("policy") != job.name


def open_batches(
    client: RunClient, job: Job, options: dict[str, Any], device: torch.device, group: str
) -> Sampler:
    """Opens this rank's sampler. `options` are for a whole batch, and `group` names the ranks."""
    tables = job.learner.sampled_tables
    options = {"prefetch": job.learner.prefetch, **options}
    if ranks.count() == 1:
        return client.sample(tables, device=device, **options)
    size, unit = options.get("size"), ranks.count() * (options.get("length") or 1)
    per_fetch = job.learner.batches_per_fetch if isinstance(job.learner, OffPolicySettings) else 1
    if size and size // per_fetch % unit:
        raise ConfigError(
            f"a batch of {size // per_fetch} cannot be split evenly among {ranks.count()} ranks: "
            f"set learners.{job.name}.batch_size to a multiple of {unit}"
        )
    if client.shards > 1 and job.serves_once:
        return _HandedOut(client, job.learner.table, options, device)
    options["size"] = size and size // ranks.count()
    if client.shards == 1:
        options |= {"group": group, "rank": ranks.own(), "world_size": ranks.count()}
    return client.sample(tables, device=device, **options)


class _HandedOut(Sampler):
    """Rank 0 makes up each batch of paths from the shards, and hands the others their parts.

    Which shard gives how much changes from batch to batch, so one sampler has to decide for all.
    """

    def __init__(
        self, client: RunClient, table: str, options: dict[str, Any], device: torch.device
    ) -> None:
        self._table = table
        self._device = device
        self._closed = False
        self._whole = client.sample_undelivered(table, **options) if ranks.own() == 0 else None

    @property
    def closed(self) -> bool:
        return self._closed

    def __next__(self) -> Batch:
        parts: list[Any] | None = None
        if self._whole is not None:
            parts = [None] * ranks.count()
            if isinstance(batch := next(self._whole, None), Undelivered):
                parts = list(map(_as_plain_values, batch.flat.split([1] * ranks.count())))
        if (part := ranks.handed_out(parts)) is None:
            raise StopIteration
        return batch_on_device(FlatBatch(*part), self._device)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        refuse_priorities(self._table)

    def update_fields(self, keys: Any, columns: Any) -> int:
        refuse_priorities(self._table)

    def close(self) -> None:
        self._closed = True
        if self._whole is not None:
            self._whole.close()


def _as_plain_values(part: FlatBatch) -> list[dict[Any, torch.Tensor]]:
    """Returns a batch's three groups as tensors. They are copies, or all of it would be sent."""
    groups = part.columns, part.state, part.info
    cpu = torch.device("cpu")
    return [as_tensors({path: each.copy() for path, each in g.items()}, cpu) for g in groups]
