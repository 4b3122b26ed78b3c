"""Makes up batches of paths from whichever shards have steps.

Each shard is usually asked for a share in proportion to its writers' lanes, and grants credit for
that share. What a shard cannot give is then asked of the others.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from millpond_core.client.connection import Connection
from millpond_core.client.frameworks import AS_IT_CAME, Delivery, Undelivered
from millpond_core.client.sampler import Sampler
from millpond_core.client.shards.shard_set import POLL_SECONDS, ShardSet
from millpond_core.client.table_sampler import TableSampler
from millpond_core.data.batch import Batch, FlatBatch
from millpond_core.data.priorities import refuse_priorities
from millpond_core.data.tree import Tree
from millpond_core.errors import MillpondError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.interrupts import Uninterrupted

_PATIENCE_SECONDS = 0.1  # After this long without a shard's part, the shards are looked at again.
_SHARES_LAST_SECONDS = 1.0
# A shard with no writer gets no share, so the steps of one that joins it would soon go stale.
_SHARES_LAST_SECONDS_WITH_AN_IDLE_SHARD = 0.02

Plan = dict[int, int]
"""How much to ask of each shard, in steps, or in sequences if the batches are of those."""


class ShardedPathSampler(Sampler):
    """Has a sampler on each shard that it asks anything of, and opens it anew to change its size.

    Args:
        limits_lag: Whether the table has a `max_lag`.
    """

    def __init__(
        self,
        shards: ShardSet,
        opening: pb.SampleRequest.Open,
        limits_lag: bool,
        delivery: Delivery,
        timeout: float | None,
    ) -> None:
        self._shards = shards
        self._opening = opening
        self._limits_lag = limits_lag
        self._delivery = delivery
        self._timeout = timeout
        self._closed = False
        self._unit = opening.length or 1
        self._samplers: dict[int, tuple[int, TableSampler]] = {}  # Each comes after its size.
        self._has_finished = False
        self._tables: dict[int, dict[str, Any]] = {}  # The status of each shard that is up.
        self._looked_at = 0.0
        # These are of the batch that is under way, and outlast a `next` that times out.
        self._parts: list[FlatBatch] = []
        self._missing: Plan = {}
        if opening.size % self._unit:
            self._open(shards.wait_for_one()[0], opening.size)  # The shard says why it refuses.
        try:
            self._ask_for(self._usual_plan())
        except BaseException:
            self.close()
            raise

    @property
    def closed(self) -> bool:
        return self._closed

    def __next__(self) -> Batch:
        if self._closed:
            raise MillpondError("this sampler is closed")
        started = time.monotonic()
        if not self._parts:
            self._missing = self._usual_plan()
        while not self._collect():
            self._look()
            if self._has_finished and not self._could_be_filled():
                raise StopIteration
            if self._timeout is not None and time.monotonic() > started + self._timeout:
                raise TimeoutError(
                    f'no batch within {self._timeout:g} s: table "{self._opening.table}" has '
                    f"{sum(map(self._available, self._tables))} steps ready, on the "
                    f"{len(self._tables)} shards that are up"
                )
            self._missing = self._plan_anew() if self._opening.size else self._usual_plan()
        parts, self._parts = self._parts, []
        batch = self._delivery.make_batch(FlatBatch.joined(parts))
        self._delivery.hand_over(batch)
        return batch

    def update_priorities(self, keys: Any, priorities: Any) -> NoReturn:
        refuse_priorities(self._opening.table)

    def update_fields(self, keys: Any, columns: Tree) -> NoReturn:
        refuse_priorities(self._opening.table)

    def close(self) -> None:
        self._closed = True
        for number in list(self._samplers):
            self._samplers.pop(number)[1].close()

    def _collect(self) -> bool:
        """Waits a moment for each part that is missing. Says whether the batch is now whole."""
        self._ask_for(self._missing)
        for number in [each for each in self._missing if each in self._samplers]:
            with suppress(TimeoutError), Uninterrupted():
                part = next(self._samplers[number][1], None)
                if isinstance(part, Undelivered):
                    self._parts.append(part.flat)
                    del self._missing[number]
                else:
                    self._samplers.pop(number)[1].close()
        return bool(self._parts) and not (self._opening.size and self._missing)

    def _ask_for(self, plan: Plan) -> None:
        """Gives each shard of the plan a sampler of its size, if the shard is up."""
        for number in [each for each in plan if each in self._tables]:
            size = plan[number] * self._unit
            if number in self._samplers and self._samplers[number][0] != size:
                self._samplers.pop(number)[1].close()
            if number not in self._samplers:
                with suppress(TimeoutError):
                    self._samplers[number] = size, self._open(number, size)

    def _open(self, number: int, size: int) -> TableSampler:
        opening = pb.SampleRequest.Open()
        opening.CopyFrom(self._opening)
        if size:
            opening.size = size
        connection = self._shards.connections[number]
        return TableSampler(connection, opening, AS_IT_CAME, _PATIENCE_SECONDS)

    def _look(self) -> None:
        statuses = self._shards.try_each(Connection.totals)
        if not statuses:
            time.sleep(POLL_SECONDS)
        self._tables = {n: status["tables"][self._opening.table] for n, status in statuses.items()}
        self._has_finished = any(status["finished"] for status in statuses.values())
        self._looked_at = time.monotonic()

    def _available(self, number: int) -> int:
        table = self._tables[number]
        return int(table["ready_steps"] + table["prefetched_steps"])

    def _could_be_filled(self) -> bool:
        needed = max(sum(self._missing.values()) * self._unit, 1)
        return sum(self._available(n) // self._unit * self._unit for n in self._tables) >= needed

    def _usual_plan(self) -> Plan:
        lifetime = _SHARES_LAST_SECONDS
        if self._limits_lag and not all(each["writer_lanes"] for each in self._tables.values()):
            lifetime = _SHARES_LAST_SECONDS_WITH_AN_IDLE_SHARD
        if time.monotonic() > self._looked_at + lifetime:
            self._look()
        if not self._opening.size:  # Each shard is asked for all that it has.
            busy = [n for n, t in self._tables.items() if t["writer_lanes"] or self._available(n)]
            return dict.fromkeys(busy or self._tables, 0)
        return self._by_lanes(self._opening.size // self._unit, list(self._tables))

    def _plan_anew(self) -> Plan:
        """Moves what a shard will not soon give to those that have steps, or will make them."""

        def will_give(number: int, count: int) -> bool:
            if number not in self._tables:
                return False
            # Promised steps that were passed over might be stale by the next batch.
            is_worth_waiting = self._limits_lag and self._tables[number]["credited_steps"] > 0
            return is_worth_waiting or self._available(number) >= count * self._unit

        plan = {n: count for n, count in self._missing.items() if will_give(n, count)}
        left = sum(self._missing.values()) - sum(plan.values())
        for number in self._tables:
            spare = self._available(number) // self._unit - plan.get(number, 0)
            if (taken := min(spare, left)) > 0:
                plan[number] = plan.get(number, 0) + taken
                left -= taken
        writing = [number for number, table in self._tables.items() if table["writer_lanes"]]
        others = [number for number in writing if number not in self._missing]
        for number, count in self._by_lanes(left, others or writing or list(self._tables)).items():
            plan[number] = plan.get(number, 0) + count
        return plan

    def _by_lanes(self, count: int, shards: list[int]) -> Plan:
        """Splits a count among shards by their writers' lanes, or evenly if they have none."""
        if not shards:
            return {0: count} if count else {}
        lanes = [self._tables[number]["writer_lanes"] for number in shards]
        ends = np.cumsum([0, *(lanes if any(lanes) else [1] * len(shards))])
        counts = np.diff(np.rint(count * ends / ends[-1])).astype(int).tolist()
        return _without_zeros(dict(zip(shards, counts, strict=True)))


def _without_zeros(plan: Mapping[int, int]) -> Plan:
    return {number: count for number, count in plan.items() if count}
