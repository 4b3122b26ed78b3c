"""A snapshot has a table as it was at one moment, and any change makes the next one due."""

import numpy as np
import pytest

from millpond import Client, Server, WindowTable, open_snapshot
from millpond_replay.tables import frames
from numbered import Numbered
from support import DEVICES, chunk, eventually, store_of


def contents_of(table):
    ring = table.top_priorities(1000)
    order = ring.info.key.argsort()
    listed = {name: ring[name][order].tolist() for name in ("id", "obs", "next_obs")}
    archived = table.sample(500, shares={"rare": 1.0})["id"][:, 0].unique().tolist()
    return listed, ring.info.priority[order].tolist(), archived


@pytest.mark.parametrize("compress", ["none", ["obs"]], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_writes_and_edits_between_its_frames_leave_no_trace(device, compress, monkeypatch):
    monkeypatch.setattr(frames, "FRAME_BYTES", 2000)

    def made():
        settings = {"scorer": "events", "keep_prob": 1, "archive_capacity": 8, "window": 2}
        return WindowTable("w", 5000, device=device, compress=compress, **settings)

    table, source, chance = made(), Numbered(4), np.random.default_rng(0)
    table.write(source.chunk(80))
    before = contents_of(table)
    keys = table.top_priorities(1000).info.key.cpu().numpy()
    saved = []
    for frame in store_of(table).save(final=False):
        saved.append(frame)
        table.write(source.chunk(20))
        for name in ("obs", "next_obs"):
            values = chance.integers(-9, 0, (40, 2, 2))
            table.update_fields(chance.choice(keys, 40), {name: values})
        table.update_priorities(chance.choice(keys, 40), chance.random(40))
    assert len(saved) > 8
    assert all(now != then for now, then in zip(contents_of(table), before, strict=True))

    copy = made()
    store, original = store_of(copy), store_of(table)
    store.adopt(original.spec, lambda path: original.packed.get(path, 1.0))
    loader = store.restore(saved[0], final=False)
    for frame in saved[1:]:
        loader.load(frame)
    loader.finish()
    assert contents_of(copy) == before


def test_the_timer_saves_each_kind_of_change_and_rests_otherwise(tmp_path):
    def saved():
        return open_snapshot(tmp_path)["w"]

    def rewards():
        return [reward for each in saved().episodes() for reward in each["reward"].tolist()]

    table = WindowTable("w", 100, window=2)
    with (
        Server([table], "127.0.0.1:0", out=tmp_path, snapshot_seconds=0.05, snapshots_kept=99) as s,
        Client(s.address) as client,
    ):
        eventually(lambda: s.status()["snapshots"])
        sampler = client.sample("w", 1)
        writer = client.writer("w")
        writer.write(chunk(2))
        eventually(lambda: rewards() == [1, 1])
        keys = client.top_priorities("w", 1).info.key
        sampler.update_fields(keys, {"reward": np.float32([[5, 6]])})
        eventually(lambda: rewards() == [5, 6])
        client.clear("w")
        eventually(lambda: len(saved()) == 0)
        eventually(lambda: s.status()["snapshot_age_seconds"] > 0.3)
