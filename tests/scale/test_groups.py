"""Samplers that take their batches together, and those at the end of a slow link."""

import time

import numpy as np
import pytest
from slow_link import SlowLink

from flow_rig import Rig
from millpond import Client, ConfigError, WindowTable
from proxy import Proxy
from support import WEIGHTS, chunk, eventually, table_status


def group_of(client, sizes, table="paths", **options):
    seats = [{"group": "g", "rank": rank, "world_size": len(sizes)} for rank in range(len(sizes))]
    return [
        client.sample(table, n, **seat, **options) for n, seat in zip(sizes, seats, strict=True)
    ]


def write(client, columns, table="paths", **options):
    with client.writer(table) as writer:
        writer.write(columns, **options)


def ids(batch):
    return batch["id"].flatten().tolist()


def test_all_get_their_next_batch_or_none_does_and_all_end_together(serve):
    client = serve()
    first, second = group_of(client, [4, 2], timeout=0.3)
    write(client, chunk(5))
    for sampler in (first, second):
        with pytest.raises(TimeoutError, match="waiting for 6 steps"):
            next(sampler)
    write(client, chunk(11, start=5))
    assert [ids(next(second)), ids(next(first))] == [[4, 5], [0, 1, 2, 3]]
    client.finish()
    assert [list(map(ids, each)) for each in (first, second)] == [[[6, 7, 8, 9]], [[10, 11]]]
    assert (table_status(client)["sampled_steps"], table_status(client)["ready_steps"]) == (12, 4)


def test_credit_covers_the_sum_of_a_groups_sizes():
    rig = Rig(max_lag=0)
    rig.publish()
    for rank in range(4):
        rig.sampler(64, seat={"group": "g", "rank": rank, "world_size": 4})
    assert [rig.writer().ask(lanes=4, length=8) for _ in range(9)] == [8] * 8 + [0]


def test_each_member_gets_windows_from_every_source(serve):
    client = serve(WindowTable("w", scorer="events", shares={"event": 0.5}, device="cpu"))
    write(client, chunk(50), table="w")
    for sampler in group_of(client, [64, 64], table="w"):
        assert set(next(sampler).info.source.tolist()) == {0, 1}


def test_sequences_are_split_with_their_state(serve):
    client = serve()
    write(client, chunk(3, 4), state=np.arange(4))
    batches = list(map(next, group_of(client, [3, 9], length=3)))
    assert [each["id"][0].tolist() for each in batches] == [[0], [1, 2, 3]]
    assert [each.info.state.tolist() for each in batches] == [[0], [1, 2, 3]]


def test_a_group_of_a_window_table_has_the_weights_of_one_batch_and_as_many_batches(serve):
    client = serve(WindowTable("w", 99, alpha=1, beta=1, samples_per_insert=8, device="cpu"))
    samplers = group_of(client, [20, 20], "w")
    write(client, chunk(21), "w", priority=np.arange(1, 22)[:, None])
    parts = list(map(next, samplers))
    lowest = min(each.info.priority.min() for each in parts)
    for each in parts:
        np.testing.assert_allclose(each.info.weight, lowest / each.info.priority, rtol=1e-6)
    next(samplers[0])
    client.finish()
    assert 1 + len(list(samplers[0])) == len(list(samplers[1]))


def test_a_group_says_which_rank_it_waits_for(serve):
    client = serve()
    write(client, chunk(20))
    first = client.sample("paths", 1, group="g", rank=0, world_size=2, timeout=0.2)
    with pytest.raises(TimeoutError, match="rank 1 to open its sampler"):
        next(first)
    with pytest.raises(ConfigError, match="must agree on world_size"):
        client.sample("paths", 1, group="g", rank=1, world_size=3)
    client.sample("paths", 1, group="g", rank=1, world_size=2)
    assert [ids(next(first)), ids(next(first))] == [[0], [2]]
    with pytest.raises(TimeoutError, match="rank 1 to use the batches that it has"):
        next(first)
    with pytest.raises(ConfigError, match="group would have 4,097 streams"):
        client.sample("paths", 1, group="huge", rank=0, world_size=4097)
    with pytest.raises(ConfigError, match="go together"):
        client.sample("paths", 1, group="g")


@pytest.mark.parametrize(
    ("size", "options", "reason"),
    [
        (1, {"world_size": 3}, "must agree on world_size"),
        (1, {"world_size": 2, "transitions": True}, "must agree on .*transitions"),
        (10**6, {"world_size": 2}, "capacity"),
    ],
)
def test_a_sampler_that_is_refused_leaves_the_rank_in_its_seat(serve, size, options, reason):
    client = serve()
    write(client, chunk(10))
    samplers = group_of(client, [1, 1], timeout=5)
    with pytest.raises(ConfigError, match=reason):
        client.sample("paths", size, group="g", rank=1, **options)
    served = [ids(next(each)) for _ in range(5) for each in samplers]
    assert served == [[step] for step in range(10)]


def test_no_step_is_served_twice_when_a_rank_leaves_or_is_cut_off(serve):
    client = serve()
    write(client, chunk(4000))
    served = []
    with Proxy(client.server.address) as proxy, Client(proxy.address) as far:
        first = client.sample("paths", 3, group="g", rank=0, world_size=2, timeout=10)
        for _ in range(3):
            with far.sample("paths", 3, group="g", rank=1, world_size=2, timeout=10) as second:
                for n in range(30):
                    served += ids(next(second)) + ids(next(first))
                    if n % 10 == 5:
                        proxy.cut()
    assert len(served) == len(set(served)) == 540


def test_ranks_stay_in_step_when_one_loses_batches_with_its_connection(serve):
    client = serve()
    write(client, chunk(100))
    seat = {"group": "g", "world_size": 2, "timeout": 10}
    with Proxy(client.server.address) as proxy, Client(proxy.address, shared_memory=False) as far:
        first = client.sample("paths", 1, rank=0, **seat)
        second = far.sample("paths", 1, rank=1, **seat)
        served = ids(next(first)) + ids(next(second))
        for _ in range(3):
            eventually(lambda n=served: table_status(client)["sampled_steps"] == len(n))
            proxy.silent = True
            served += ids(next(first))  # the other rank's part of this batch never arrives
            proxy.cut()
            proxy.silent = False
            served += ids(next(second))
            served += ids(next(second)) + ids(next(first))
        eventually(lambda: table_status(client)["sampled_steps"] == len(served))
        client.finish()
        rest = [[id for batch in each for id in ids(batch)] for each in (first, second)]
    assert len(rest[0]) == len(rest[1])
    assert sorted(served + rest[0] + rest[1]) == list(range(100))


# Slow links


def test_over_a_slow_link_a_deep_prefetch_serves_paths_without_asking_and_loses_none(serve):
    client = serve()
    write(client, chunk(400))
    with (
        SlowLink(client.server.address, 0.025) as link,
        Client(link.address, shared_memory=False) as far,
    ):
        with far.sample("paths", 2, prefetch=16) as batches:
            served = ids(next(batches))
            eventually(lambda: table_status(client)["prefetched_steps"] == 32)
            for _ in range(49):
                served += ids(next(batches))
        assert served == list(range(100))
    assert ids(next(client.sample("paths"))) == list(range(100, 400))


def test_a_batch_that_would_be_stale_in_its_turn_is_not_sent_ahead(serve):
    client = serve(max_lag=2)
    with Client(client.server.address) as first:
        write(client, chunk(40), version=first.publish(WEIGHTS))
    with (
        SlowLink(client.server.address, 0.025) as link,
        Client(link.address, shared_memory=False) as far,
        far.sample("paths", 2, prefetch=16, timeout=0.5) as batches,
    ):
        for _ in range(3):
            next(batches)
            far.publish(WEIGHTS)
        with pytest.raises(TimeoutError, match="dropped 34 as stale"):
            next(batches)


def test_the_status_names_a_slow_link(serve):
    client = serve()
    write(client, chunk(4000))
    with (
        SlowLink(client.server.address, 0.025) as link,
        Client(link.address, shared_memory=False) as far,
    ):
        batches = far.sample("paths", 1)
        deadline = time.monotonic() + 30
        while table_status(client)["bottleneck"] != "network":
            next(batches)
            assert time.monotonic() < deadline
        assert table_status(client)["round_trip_seconds"] >= 0.05
