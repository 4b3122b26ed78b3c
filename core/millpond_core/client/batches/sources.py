"""Where one table's part of a batch comes from: one server, or a part from each of its shards."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from millpond_core.client.batches.inbox import Arrival, Inbox
from millpond_core.data.arrays import Array
from millpond_core.data.batch import FlatBatch, split_bounds
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.shard import SHARD_BIT

_RING = 0  # It is the first of a window table's sources.

_Stocks = Mapping[int, pb.SampleResponse.Stock]


class Source:
    """A table on one server, which forms whole batches by itself.

    Attributes:
        is_over: Whether it knows that no further batch will come.
    """

    def __init__(self, inboxes: Sequence[Inbox]) -> None:
        self.inboxes = inboxes
        self.is_over = False

    def update(self, is_waiting: bool) -> None:
        """Acts on whatever has changed."""
        if is_waiting:
            for inbox in self.awaited():
                inbox.want()

    def awaited(self) -> list[Inbox]:
        """Returns the streams that the next batch has to wait for."""
        return [each for each in self.inboxes if not each.has_next()]

    def use(self, waited: float) -> Arrival:
        """Acknowledges the next batch, and returns it. No stream may be awaited."""
        arrival = self.inboxes[0].use(waited)
        assert arrival
        return arrival


class _Plan(NamedTuple):
    """What has been ordered for one batch.

    Attributes:
        counts: For each shard that takes part, how much it gives from each source.
        rewinds: For each of those, how often it had rewound. One more rewind cancels its order.
        masses: For windows, each shard's mass of each source, as [shards, sources].
    """

    counts: dict[int, list[int]]
    rewinds: dict[int, int]
    masses: Array | None


class ShardedSource(Source):
    """A table on several shards. It orders each shard's part of a batch, going by their stocks.

    Windows are drawn from the shards in proportion to their priority mass. Paths come from the
    steps that are ready, and under a `max_lag` from the shards whose writers will make them.

    A stock is a shard's report of what it can give, and an order is the message `Part`. If any
    shard rewinds, goes away or can no longer fill its order, all rewind and are given new orders.
    """

    def __init__(self, inboxes: Sequence[Inbox]) -> None:
        super().__init__(inboxes)
        self._opening = inboxes[0].opening
        self._plans: deque[_Plan] = deque()
        # For each shard, the number of each order that its stock may not allow for, and its cost.
        self._uncounted: list[list[tuple[int, float]]] = [[] for _ in inboxes]
        self._told: dict[int, object] = {}
        self._generator: np.random.Generator | None = None

    def update(self, is_waiting: bool) -> None:
        if self._is_cancelled() or (is_waiting and self._is_hopeless()):
            self._plans.clear()
            for inbox, uncounted in zip(self.inboxes, self._uncounted, strict=True):
                inbox.rewind()
                uncounted.clear()
        stocks = {
            n: each.stock for n, each in enumerate(self.inboxes) if each.is_open and each.stock
        }
        if stocks and len(stocks) == sum(each.is_open for each in self.inboxes):
            # A batch of all there is cannot be ordered ahead.
            most = self._opening.prefetch if self._opening.size else is_waiting
            while len(self._plans) < most and self._order(stocks):
                pass
            self._tell_of_each_other(stocks)
            is_finished = any(each.finished for each in stocks.values())
            self.is_over = is_waiting and is_finished and not self._plans
        super().update(is_waiting)

    def awaited(self) -> list[Inbox]:
        if not self._plans:
            return list(self.inboxes)
        giving = [self.inboxes[n] for n, counts in self._plans[0].counts.items() if any(counts)]
        return [each for each in giving if not each.has_next()]

    def use(self, waited: float) -> Arrival:
        plan = self._plans.popleft()
        parts = filter(None, [self.inboxes[shard].use(waited) for shard in plan.counts])
        batch = FlatBatch.joined([each.batch for each in parts])
        if plan.masses is not None:
            batch = self._as_of_one_table(batch, plan.masses)
        return Arrival(batch, batch.info.get(("version",)))

    # Ordering

    def _is_cancelled(self) -> bool:
        return any(
            self.inboxes[shard].rewinds != rewinds or not self.inboxes[shard].is_open
            for plan in self._plans
            for shard, rewinds in plan.rewinds.items()
        )

    def _is_hopeless(self) -> bool:
        """Tells whether a shard has come to lack what was ordered of it for the next batch."""
        for shard, counts in self._plans[0].counts.items() if self._plans else ():
            inbox = self.inboxes[shard]
            if (stock := inbox.stock) and stock.formed <= inbox.used and any(counts):
                if not stock.masses:
                    is_short = stock.spare < counts[0] and (stock.finished or not stock.lanes)
                else:
                    pairs = zip(counts, stock.masses, strict=True)
                    is_short = stock.finished or any(count and not mass for count, mass in pairs)
                if is_short:
                    return True
        return False

    def _spare(self, stocks: _Stocks) -> dict[int, float]:
        """Returns each shard's `Stock.spare`, less the orders that it has yet to count."""
        for shard, stock in stocks.items():
            self._uncounted[shard] = [
                each for each in self._uncounted[shard] if each[0] > stock.formed
            ]
        return {n: stocks[n].spare - sum(cost for _, cost in self._uncounted[n]) for n in stocks}

    def _order(self, stocks: _Stocks) -> bool:
        """Orders one more batch, or returns False if that has to wait."""
        spare, masses = self._spare(stocks), None
        first = next(iter(stocks.values()))
        if first.masses:
            masses = np.zeros((len(self.inboxes), len(first.masses)))
            masses[list(stocks)] = [each.masses for each in stocks.values()]
            counts = self._counts_of_windows(stocks, spare, masses)
        else:
            counts = self._counts_of_paths(stocks, spare)
        if not counts:
            return False
        costs: dict[int, float] = {shard: sum(each) for shard, each in counts.items()}
        if masses is not None:
            # Draws are charged so as to leave all shards level. Otherwise their counts would drift
            # apart, and the sum would leap when one goes away.
            level = (sum(spare.values()) - self._opening.size) / len(spare)
            is_limited = first.tolerance < math.inf
            costs = {shard: spare[shard] - level if is_limited else 0.0 for shard in counts}
        for shard, own in counts.items():
            inbox = self.inboxes[shard]
            number = inbox.used + 1 + sum(shard in plan.counts for plan in self._plans)
            self._uncounted[shard].append((number, costs[shard]))
            inbox.say(part={"counts": own, "shift": costs[shard] - sum(own)})
        self._plans.append(_Plan(counts, {n: self.inboxes[n].rewinds for n in counts}, masses))
        return True

    def _counts_of_paths(self, stocks: _Stocks, spare: Mapping[int, float]) -> dict[int, list[int]]:
        lanes = {n: each.lanes for n, each in stocks.items() if each.lanes and not each.finished}
        ready = {n: int(spare[n]) for n in stocks if n not in lanes and spare[n] > 0}
        if not self._opening.size:
            return {shard: [1] for shard in ready | lanes}
        total = self._opening.size // (self._opening.length or 1)
        at_once = min(total, sum(ready.values()))
        if at_once < total and not lanes:
            return {}
        counts = _divided(at_once, ready) | _divided(total - at_once, lanes)
        return {shard: [counts.get(shard, 0)] for shard in stocks}

    def _counts_of_windows(
        self, stocks: _Stocks, spare: Mapping[int, float], masses: Array
    ) -> dict[int, list[int]]:
        size, totals = self._opening.size, masses.sum(axis=0)
        first = next(iter(stocks.values()))
        # The margins allow for rounding, since a shard has a fraction of `min_size`.
        is_earned = sum(spare.values()) + first.tolerance > size - 1e-6
        has_enough = sum(each.lacking for each in stocks.values()) < 1e-6 and totals[_RING]
        if not (is_earned and has_enough) or any(each.finished for each in stocks.values()):
            return {}
        if self._generator is None:
            self._generator = np.random.default_rng(self.inboxes[min(stocks)].settings["seed"])
        wanted = np.array(first.wanted, np.int64) * (totals > 0)
        wanted[_RING] += size - wanted.sum()
        counts = np.zeros(masses.shape, np.int64)
        for source in np.flatnonzero(wanted):
            shares = masses[:, source] / totals[source]
            counts[:, source] = self._generator.multinomial(wanted[source], shares)
        return {shard: counts[shard].tolist() for shard in stocks}

    def _tell_of_each_other(self, stocks: _Stocks) -> None:
        """Lets each shard's limiter count the others, and its new windows get their priority."""
        spare = self._spare(stocks)
        for shard in [each for each in stocks if stocks[each].masses]:
            others = [each for each in stocks if each != shard]
            news = {
                "spare": sum(spare[each] for each in others),
                "lacking": sum(stocks[each].lacking for each in others),
                "highest": max(each.highest for each in stocks.values()),
            }
            if self._told.get(shard) != (told := (self.inboxes[shard].opening.call, news)):
                self._told[shard] = told
                self.inboxes[shard].say(elsewhere=news)

    def _as_of_one_table(self, batch: FlatBatch, masses: Array) -> FlatBatch:
        """Gives the shards' windows the probabilities and the weights that one table would."""
        source, key = batch.info["source",], batch.info["key",]
        share_of_shard = masses[key >> SHARD_BIT, source] / masses.sum(axis=0)[source]
        probability = np.maximum(batch.info["probability",] * share_of_shard, np.finfo(float).tiny)
        usual_beta = next(each.settings["beta"] for each in self.inboxes if each.settings)
        beta = self._opening.beta if self._opening.HasField("beta") else usual_beta
        weight = np.ones(len(key))
        if (in_ring := source == _RING).any():
            weight[in_ring] = (probability[in_ring] / probability[in_ring].min()) ** -beta
        own = {("probability",): probability, ("weight",): weight}
        return replace(
            batch, info={**batch.info, **{k: v.astype(np.float32) for k, v in own.items()}}
        )


def _divided(count: int, weights: Mapping[int, int]) -> dict[int, int]:
    bounds = pairwise(split_bounds(count, [*weights.values()])) if weights else ()
    return {shard: end - start for shard, (start, end) in zip(weights, bounds, strict=True)}
