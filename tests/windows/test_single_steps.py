"""`add` takes a step that is like the last one quickly. Nothing may tell that from the outside."""

import threading

import numpy as np
import pytest
import torch

from millpond import ChunkError, Client, Server, WindowTable
from millpond_core.data.tree import map_tree
from support import DEVICES, eventually


def step(number, **fields):
    obs = {"position": np.full(2, number, np.float32)}
    usual = {"id": number, "obs": obs, "reward": 0.5, "terminated": False, "truncated": 0}
    return usual | fields


def as_one_row(tree):
    return map_tree(lambda leaf: np.array(leaf)[None, None], tree)


def assert_same(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)
    for name in ("mask", "key", "version", "first", "priority", "probability", "weight"):
        assert getattr(ours.info, name).equal(getattr(theirs.info, name)), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(12))
def test_added_steps_are_drawn_as_if_each_had_been_written_alone(seed, device):
    rng = np.random.default_rng(seed)
    settings = {
        "capacity": int(rng.choice([9, 40, 300])),
        "window": int(rng.integers(1, 4)),
        "stride": int(rng.integers(1, 3)),
        "episode_ends": str(rng.choice(["pad", "cross"])),
        "history": int(rng.integers(2)),
    }
    added, written = (WindowTable("t", alpha=1, seed=0, device=device, **settings) for _ in "ab")
    writer, version, draws = 0, 0, 0
    for number in range(600):
        writer ^= rng.random() < 0.03
        version += rng.random() < 0.03
        following = {"position": np.full(2, number + 1 - (rng.random() < 0.1), np.float32)}
        given = step(number, next_obs=following, terminated=bool(rng.random() < 0.1))
        priority = 10.0 * number if seed % 2 and number > 200 and rng.random() < 0.05 else None
        added.add(given, writer=writer, version=version, priority=priority)
        as_row = priority and [[priority]]
        written.write(as_one_row(given), writer=writer, version=version, priority=as_row)
        given["obs"]["position"][:] = -1  # A simulator may use its array again.
        assert len(added) == len(written)
        chance = rng.random()
        if chance < 0.01:
            for table in (added, written):
                table.end_writer(writer)
        elif chance < 0.06 and len(written.top_priorities(1).info.key):
            batch = added.sample(20)
            assert_same(batch, written.sample(20))
            for table in (added, written):
                table.update_priorities(batch.info.key, np.full(20, number + 1))
            draws += 1
    assert draws > 10
    assert_same(added.top_priorities(300), written.top_priorities(300))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"reward": float("nan")}, "not a finite float32"),
        ({"reward": 1e39}, "not a finite float32"),
        ({"truncated": 2}, "not 0 or 1"),
        ({"id": 2**63}, "is int64, but this chunk has uint64"),
        ({"id": 2**70}, "which is no number"),
        ({"id": 1.5}, "is int64, but this chunk has float64"),
        ({"obs": {"position": np.zeros(1, np.float32)}}, r"this chunk has float32\[1\]"),
        ({"obs": {"position": np.zeros(2)}}, "this chunk has float64"),
        ({"obs": {"place": np.zeros(2, np.float32)}}, "is missing from this chunk"),
        ({"extra": 1}, "lacks"),
    ],
)
@pytest.mark.parametrize("served", [False, True])
def test_a_wrong_step_after_right_ones_is_refused_at_once(serve, served, fields, reason):
    table = WindowTable("t", 100, window=1, device="cpu")
    client = serve(table) if served else None
    target = client.writer("t") if served else table
    for number in range(4):
        target.add(step(number))
    with pytest.raises(ChunkError, match=reason):
        target.add(step(9, **fields))
    target.add(step(4))
    if served:
        target.flush()
    episodes = [*(client.episodes("t") if served else table.episodes())]
    assert [each["id"].tolist() for each in episodes] == [[0, 1, 2, 3], [4]]
    assert [each["obs"]["position"][:, 0].tolist() for each in episodes] == [[0, 1, 2, 3], [4]]


def test_a_writers_chunk_leaves_with_its_last_step(serve):
    table = WindowTable("t", 100, window=1, device="cpu")
    writer = serve(table).writer("t", chunk_length=8)
    for number in range(16):
        writer.add(step(number))
    eventually(lambda: len(table) == 16)


def test_a_priority_that_was_given_is_the_highest_for_the_windows_after_it():
    table = WindowTable("t", 100, window=3, alpha=1, device="cpu")
    for number in range(8):
        table.add(step(number), priority=50 if number == 0 else None)
    assert table.top_priorities(10).info.priority.tolist() == [50] * 6


def test_the_steps_in_a_writer_leave_for_the_thread_that_added_the_last(serve):
    client = serve(WindowTable("t", 100, window=1, min_size=5, device="cpu"))
    writer = client.writer("t")
    first = threading.Thread(target=writer.add, args=[step(0)])
    first.start()
    first.join()
    for number in range(1, 5):
        writer.add(step(number))
    with client.sample("t", 200, timeout=10) as batches:
        assert set(next(batches)["id"].flatten().tolist()) == {0, 1, 2, 3, 4}


def test_a_thread_that_waits_for_a_batch_gets_the_step_that_it_lacks():
    table = WindowTable("t", 100, window=1, min_size=5, device="cpu")
    for number in range(4):
        table.add(step(number))
    adding = threading.Timer(0.2, table.add, [step(4)])
    adding.start()
    assert set(table.sample(200, timeout=60)["id"].flatten().tolist()) == {0, 1, 2, 3, 4}
    adding.join()


def test_a_server_gets_every_step_that_its_table_was_given():
    table = WindowTable("t", 100, window=1, device="cpu")
    for number in range(5):
        table.add(step(number))
    with Server([table], "127.0.0.1:0", metrics=None) as server, Client(server.address) as client:
        assert client.status()["tables"]["t"]["inserted_steps"] == 5
