"""A kind of table that the server has never heard of is served, saved and restored."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest

from millpond import Client, ConfigError, PathTable, Server
from millpond_core.data.batch import FlatBatch
from millpond_replay.tables.frames import Frame, grouped
from millpond_replay.tables.kinds import KINDS, make_table, parse_table
from millpond_replay.tables.queue_store import QueueStore
from millpond_replay.tables.requests import Reservation, Shortage
from millpond_replay.tables.settings import QueueSettings
from support import WEIGHTS, chunk, scrape, table_status


class BestFirstSettings(QueueSettings):
    fixed_keys = ("by",)

    kind: Literal["best-first"] = "best-first"
    capacity: int = 100
    by: str = "reward"


@dataclass(frozen=True, kw_only=True)
class Steps(Reservation):
    steps: list


class BestFirstStore(QueueStore):
    """Serves each step once, and those that are highest in the field `by` first."""

    def __init__(self, name, settings):
        super().__init__(name, settings)
        self.steps = []

    @property
    def held(self):
        return len(self.steps)

    def has_room(self, chunk, stalled):
        return self.held + chunk.steps <= self.settings.capacity

    def insert(self, writer, chunk):
        self.adopt(chunk.spec, chunk.probe)
        self._add({path: chunk.rows(path) for path in self.spec.fields}, chunk.steps)

    def reserve(self, request):
        if self.held < request.size:
            return None
        self.steps.sort(key=lambda step: -step[self.settings.by,])
        best, self.steps = self.steps[: request.size], self.steps[request.size :]
        return Steps(size=request.size, steps=best)

    def gather(self, reservation, request):
        columns = self._columns(reservation.steps)
        reward = columns["reward",]
        info = {"mask": reward >= 0, "margin": reward - reward.min()}
        return FlatBatch(columns, {}, {(name,): column for name, column in info.items()})

    def consume(self, reservation):
        pass

    def release(self, reservation):
        self.steps += reservation.steps

    def shortage(self, request):
        return Shortage(f"it has only {self.held} steps")

    def save(self, final):
        steps = self.steps if final else []
        yield Frame("head", {}, {})
        if steps:
            yield Frame("steps", {"count": len(steps)}, grouped("fields", self._columns(steps)))

    def restore(self, head, final):
        return self

    def load(self, frame):
        count = frame.notes["count"]
        self._add(frame.columns("fields", self.spec.fields, count), count)

    def finish(self):
        pass

    def _add(self, columns, count):
        self.steps += [
            {path: each[n].copy() for path, each in columns.items()} for n in range(count)
        ]
        self.inserted += count

    def _columns(self, steps):
        return {path: np.stack([step[path] for step in steps]) for path in self.spec.fields}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setattr(KINDS, "_entries", dict(KINDS._entries))  # Other tests must not see it.
    KINDS.register("best-first", BestFirstStore, BestFirstSettings)


def serving(folder, **keys):
    best = make_table("best", parse_table({"kind": "best-first", **keys}, "tables.best"))
    return Server([best, PathTable("paths")], "127.0.0.1:0", metrics="127.0.0.1:0", out=folder)


def test_it_is_served_saved_and_restored(tmp_path):
    rewards = np.float32([[3, 1], [4, 0], [5, 9]])
    with serving(tmp_path) as server, Client(server.address) as client:
        client.publish(WEIGHTS)
        with client.writer(["best", "paths"], lanes=2, chunk_length=3) as writer:
            writer.next_policy()
            writer.write(chunk(writer.credit, 2, reward=rewards))
        assert scrape(server.metrics_address)["millpond_table_fill_ratio", "best"] == 0.06
        assert next(client.sample("best", 2))["reward"].tolist() == [9, 5]
        with pytest.raises(ConfigError, match="no priorities"):
            client.top_priorities("best", 1)

    with pytest.raises(ConfigError, match="tables.best.by was reward and is now id"):
        serving(tmp_path, by="id")

    with serving(tmp_path) as server, Client(server.address) as client:
        assert table_status(client, "best")["kind"] == "best-first"
        batches = client.sample("best", 3, timeout=0.2)
        batch = next(batches)
        assert (batch["reward"].tolist(), batch["id"].tolist()) == ([4, 3, 1], [2, 0, 1])
        assert batch.info.margin.tolist() == [3, 2, 0]
        with pytest.raises(TimeoutError, match="it has only 1 steps"):
            next(batches)
        assert next(client.sample("paths"))["reward"].tolist() == [3, 4, 5, 1, 0, 9]
