"""Opens a learner's stream of batches, of which each rank gets its part."""

from typing import Any, TypeAlias

import torch

from millpond_core.client.batches.stream_sampler import StreamSampler
from millpond_core.client.frameworks import AS_IT_CAME, Undelivered
from millpond_core.client.run import RunClient
from millpond_core.client.sampler import Sampler
from millpond_core.data.batch import Batch, FlatBatch
from millpond_core.data.priorities import refuse_priorities
from millpond_core.errors import ConfigError
from millpond_core.tensors.convert import as_tensors, batch_on_device
from millpond_learner import ranks
from millpond_learner.settings import Job, OffPolicySettings


def open_batches(
    client: RunClient, job: Job, options: dict[str, Any], device: torch.device, group: str
) -> "LearnerBatches":
    """Opens this rank's sampler. `options` are for a whole batch, and `group` names the ranks."""
    tables = job.learner.sampled_tables
    options = {"prefetch": job.learner.prefetch, **options}
    if ranks.count() == 1:
        return client.learner_sampler(tables, device=device, **options)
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
    return client.learner_sampler(tables, device=device, **options)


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
        self._whole = None
        if ranks.own() == 0:
            self._whole = client.learner_sampler(table, device=AS_IT_CAME, **options)

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def policy_lag(self) -> float | None:
        return self._whole.policy_lag if self._whole else None

    def status(self) -> dict[str, Any]:
        assert self._whole  # Only rank 0 reports.
        return self._whole.status()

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


LearnerBatches: TypeAlias = StreamSampler | _HandedOut


def _as_plain_values(part: FlatBatch) -> list[dict[Any, torch.Tensor]]:
    """Returns a batch's three groups as tensors. They are copies, or all of it would be sent."""
    groups = part.columns, part.state, part.info
    cpu = torch.device("cpu")
    return [as_tensors({path: each.copy() for path, each in g.items()}, cpu) for g in groups]
