import subprocess
import sys

import numpy as np
import pytest

from millpond import ChunkError, RunFinishedError
from support import WEIGHTS, chunk, eventually, lane, table_status


def ids(batch):
    return batch["id"].tolist()


def test_a_full_table_holds_the_writer_back_and_overwrites_nothing(serve):
    client = serve(capacity=8)
    writer = client.writer("paths", timeout=0.3)
    for start in range(0, 16, 4):
        writer.write(chunk(4, start=start))
    eventually(lambda: table_status(client)["fill_ratio"] == 1)
    with pytest.raises(TimeoutError, match='"paths" is 100% full'):
        writer.flush()
    assert table_status(client)["inserted_steps"] == 8
    batches = client.sample("paths", 8)
    assert ids(next(batches)) + ids(next(batches)) == list(range(16))
    assert table_status(client)["writer_blocked_seconds"] > 0


def test_sizes_that_cannot_meet_inside_the_capacity_do_not_deadlock(serve):
    client = serve(capacity=10)
    writer, batches = client.writer("paths"), client.sample("paths", 8, timeout=30)
    for start in range(0, 24, 6):
        writer.write(chunk(6, start=start))
    assert [id for _ in range(3) for id in ids(next(batches))] == list(range(24))


def test_a_chunk_that_waits_for_room_is_refused_when_the_run_finishes(serve):
    client = serve(capacity=2)
    writer = client.writer("paths")
    writer.write(chunk(2))
    writer.write(chunk(2))
    client.finish()
    with pytest.raises(RunFinishedError):
        writer.close()


def test_open_paths_that_fill_the_table_are_an_error_that_names_the_cure(serve):
    client = serve(capacity=8, whole_episodes=True)
    writer = client.writer("paths")
    for start in (0, 4, 8):
        writer.write(chunk(4, start=start))
    with pytest.raises(ChunkError, match="8 of its 8 steps are in episodes.*raise its capacity"):
        writer.flush()
    assert ids(next(client.sample("paths", 8))) == list(range(8))


@pytest.mark.parametrize("max_lag", [None, 0])
def test_whole_episodes_far_longer_than_a_batch_are_served_whole(max_lag, serve):
    client = serve(capacity=2000, whole_episodes=True, max_lag=max_lag, gamma=1)
    batches = client.sample("paths", 10, timeout=30)
    client.publish(WEIGHTS)
    with client.writer("paths", lanes=2, chunk_length=20) as writer:
        for start in range(0, 1000, 40):
            writer.next_policy()
            assert writer.credit == 20
            ends = np.zeros((20, 2), bool)
            ends[-1] = start == 960
            writer.write(chunk(20, 2, start, values=False, terminated=ends))
    served = [next(batches) for _ in range(100)]
    assert [id for batch in served for id in ids(batch)] == [*range(0, 1000, 2), *range(1, 1000, 2)]
    assert served[0].info.returns[0] == 500


def test_a_sampler_that_takes_one_batch_and_closes_loses_nothing(serve):
    client, seen = serve(), []
    with client.writer("paths") as writer:
        writer.write(chunk(30))
    for _ in range(10):
        with client.sample("paths", 3) as batches:
            seen += ids(next(batches))
    assert seen == list(range(30))


def test_a_killed_client_costs_only_its_prefetched_batches_and_closes_its_paths(serve):
    client = serve(whole_episodes=True, server={"writer_grace_seconds": 0.5})
    program = f"""
import millpond, numpy as np
client = millpond.Client({client.server.address!r})
zeros, ids = np.zeros((8, 1)), np.arange(8)[:, None]
writer = client.writer("paths")
names = ("reward", "truncated", "value", "next_value")
writer.write(dict.fromkeys(names, zeros) | dict(id=ids, terminated=ids == 5))
next(client.sample("paths", 2))
input()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as other:
        eventually(lambda: table_status(client)["sampled_steps"] == 2)
        eventually(lambda: table_status(client)["prefetched_steps"] == 4)
        other.kill()
    eventually(lambda: table_status(client)["dropped_steps"].get("sampler_lost") == 4)
    assert ids(next(client.sample("paths"))) == [6, 7]


def test_open_paths_without_values_are_dropped_and_counted(serve):
    client = serve(whole_episodes=True)
    with client.writer("paths") as writer:
        writer.write(chunk(5, values=False, terminated=lane(0, 1, 0, 0, 0)))
    assert table_status(client)["dropped_steps"] == {"stale": 0, "writer_lost": 3, "server_lost": 0}
    assert ids(next(client.sample("paths"))) == [0, 1]


def test_an_idle_sampler_does_not_keep_steps_from_one_that_waits(serve):
    client = serve()
    idle = client.sample("paths", 2, timeout=30)
    with client.writer("paths") as writer:
        writer.write(chunk(4))
    eventually(lambda: table_status(client)["prefetched_steps"] == 4)
    assert ids(next(client.sample("paths", 2, timeout=30))) == [0, 1]
    assert ids(next(idle)) == [2, 3]


def test_a_prefetched_batch_that_goes_stale_is_never_served(serve):
    client = serve(max_lag=1)
    writer, batches = client.writer("paths"), client.sample("paths", 4, timeout=30)
    writer.write(chunk(2), version=client.publish(WEIGHTS))
    writer.write(chunk(2, start=2))
    eventually(lambda: table_status(client)["prefetched_steps"] == 4)
    client.publish(WEIGHTS)
    writer.write(chunk(2, start=4), version=client.publish(WEIGHTS))
    batch = next(batches)
    assert (ids(batch), batch.info.version.tolist()) == ([2, 3, 4, 5], [-1, -1, 3, 3])
    assert table_status(client)["dropped_steps"]["stale"] == 2


def test_without_max_lag_nothing_goes_stale(serve):
    client = serve()
    with client.writer("paths") as writer:
        writer.write(chunk(2), version=client.publish(WEIGHTS))
    for _ in range(50):
        client.publish(WEIGHTS)
    assert ids(next(client.sample("paths", 2))) == [0, 1]
    eventually(lambda: table_status(client)["policy_lag"] == 50)
