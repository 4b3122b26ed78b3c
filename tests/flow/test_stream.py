"""The stream of batches: what is sent ahead, what is given back, and what is left in doubt."""

import pytest

from flow_rig import FakeSampler, Rig
from millpond import WindowTable
from support import chunk


def test_batches_go_ahead_up_to_the_prefetch_and_come_back_in_order_when_the_sampler_leaves():
    rig = Rig()
    rig.writer().write(chunk(8))
    sampler = rig.sampler(2, prefetch=3)
    assert sampler.prefetched == [[0, 1], [2, 3], [4, 5]]
    sampler.next()
    sampler.close()
    assert rig.sampler(None).next() == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("max_lag", [0, 1, 3])
def test_only_batches_that_will_be_fresh_in_their_turn_go_ahead(max_lag):
    rig = Rig(max_lag=max_lag)
    rig.writer().write(chunk(20), version=rig.publish())
    assert len(rig.sampler(2, prefetch=8).prefetched) == max_lag + 1


def test_a_further_batch_under_one_version_comes_only_when_it_is_wanted():
    rig = Rig(max_lag=0)
    rig.writer().write(chunk(6), version=rig.publish())
    sampler = rig.sampler(2)
    assert (sampler.next(), sampler.prefetched, sampler.next()) == ([0, 1], [], [2, 3])


def test_a_want_that_overtakes_its_publish_earns_no_credit_under_the_old_version():
    rig = Rig(max_lag=0)
    sampler, writer = rig.sampler(2), rig.writer()
    sampler.published = rig.publish()
    writer.write(chunk(writer.ask(lanes=1, length=2)), version=1)
    sampler.next()
    sampler.published = 2
    assert (sampler.next(), writer.ask(lanes=1, length=2)) == (None, 0)
    rig.publish()
    assert writer.credits[-1][:2] == (2, 2)


def test_a_batch_that_goes_stale_is_given_back_and_its_fresh_steps_are_sent_again():
    rig = Rig(max_lag=1)
    writer, sampler = rig.writer(), rig.sampler(4)
    writer.write(chunk(2), version=rig.publish())
    writer.write(chunk(2, start=2), version=rig.publish())
    assert sampler.prefetched == [[0, 1, 2, 3]]
    writer.write(chunk(2, start=4), version=rig.publish())
    assert sampler.prefetched == [[2, 3, 4, 5]]
    assert rig.status()["dropped_steps"]["stale"] == 2


def test_a_sampler_holds_a_batch_against_a_publish_of_its_own_that_has_yet_to_arrive():
    rig = Rig(max_lag=1)
    rig.writer().write(chunk(2), version=rig.publish())
    sampler = rig.sampler(2)
    sampler.published = 3
    assert (sampler.prefetched, sampler.next(), sampler.prefetched) == ([[0, 1]], None, [])


def test_a_batch_does_not_wait_for_a_chunk_that_waits_for_its_room():
    rig = Rig(max_lag=0, capacity=8)
    rig.publish()
    sampler, first, second = rig.sampler(None), rig.writer(), rig.writer()
    assert (first.ask(lanes=1, length=8), second.ask(lanes=1, length=8)) == (8, 1)
    second.write(chunk(1), version=1)
    assert sampler.next() is None
    first.write(chunk(8, start=1), version=1)
    assert (sampler.got, first.answers) == ([[0]], [1])


def test_an_idle_sampler_is_asked_for_its_batches_when_another_waits():
    rig = Rig()
    idle = rig.sampler(2)
    rig.writer().write(chunk(2))
    assert (rig.sampler(2).next(), idle.said, idle.prefetched) == ([0, 1], ["rewind"], [])


def test_a_sampler_that_gives_up_is_told_what_the_table_waits_for():
    sampler = Rig().sampler(2)
    sampler.next()
    assert sampler.said == []
    sampler.give_up()
    assert sampler.said[0].startswith('table "paths" is waiting for 2 steps')


def test_after_a_break_the_sampler_says_what_it_has_used_and_the_rest_comes_again():
    rig = Rig()
    rig.writer().write(chunk(6))
    sampler = rig.sampler(2)
    sampler.cut()
    assert (sampler.next(), rig.status()["sampled_steps"]) == ([0, 1], 0)
    sampler.connect()
    assert (sampler.prefetched, rig.status()["sampled_steps"]) == ([[2, 3], [4, 5]], 2)


@pytest.mark.parametrize(("away", "lost"), [(29.9, 0), (30.0, 4)])
def test_a_killed_samplers_batches_hold_nobody_up_and_are_dropped_after_the_grace(away, lost):
    rig = Rig(max_lag=1, capacity=4, server={"writer_grace_seconds": 30})
    writer, killed = rig.writer(), rig.sampler(2)
    writer.write(chunk(4), version=rig.publish())
    killed.cut()
    successor = rig.sampler(2)
    for start in (4, 6):
        writer.write(chunk(writer.ask(lanes=1, length=2), start=start), version=1)
    assert successor.prefetched == [[4, 5], [6, 7]]
    rig.wait(away)
    assert rig.status()["dropped_steps"].get("sampler_lost", 0) == lost


def test_newer_steps_leave_older_ones_on_their_way_as_many_batches_as_those_need():
    rig = Rig(max_lag=2)
    sampler, (quick, *slow) = rig.sampler(2), [rig.writer() for _ in range(3)]
    rig.publish()
    assert [each.ask(lanes=1, length=2) for each in (quick, *slow)] == [2, 2, 2]
    quick.write(chunk(2), version=1)
    assert sampler.next() == [0, 1]
    rig.publish()
    quick.write(chunk(quick.ask(lanes=1, length=2), start=20), version=2)
    assert sampler.prefetched == []
    for writer, start in zip(slow, (2, 4), strict=True):
        writer.write(chunk(2, start=start), version=1)
    for expected in ([2, 3], [4, 5], [20, 21]):
        assert sampler.next() == expected
        rig.publish()
    assert rig.status()["dropped_steps"].get("stale", 0) == 0


def test_an_opening_that_was_delayed_cannot_undo_a_later_one():
    rig = Rig()
    rig.writer().write(chunk(4))
    sampler = rig.sampler(2, prompt=False)
    (late,) = sampler.wires.values()
    sampler.cut(is_noticed=False)
    sampler.is_prompt = True
    sampler.connect()
    rig.do(late.conversation.receive, [(late.up.popleft(), None)])
    assert "connected again" in str(late.down.popleft()[1])
    assert (sampler.next(), sampler.next(), sampler.ended) == ([0, 1], [2, 3], [])


def test_a_cleared_table_drops_the_batches_that_come_back():
    rig = Rig()
    rig.writer().write(chunk(6))
    sampler = rig.sampler(2)
    rig.do(rig.broker.feeds["paths"].clear)
    assert (sampler.prefetched, rig.status()["dropped_steps"]["cleared"]) == ([], 6)


def test_a_window_table_draws_a_batch_for_each_that_is_used():
    rig = Rig(WindowTable("w", 10, device="cpu"))
    rig.writer().write(chunk(1, start=7))
    idle, busy = rig.sampler(3), rig.sampler(3)
    assert [busy.next() for _ in range(5)] == [[7] * 3] * 5
    assert (len(busy.prefetched), len(idle.prefetched), idle.said) == (2, 2, [])
    assert rig.status()["served_windows"] == {"ring": 15}


def test_shards_that_are_written_unevenly_stay_level_so_that_losing_one_stalls_nothing():
    limited = {"samples_per_insert": 1, "tolerance": 20, "device": "cpu"}
    rigs = [Rig(WindowTable("w", 10, **limited), shard=f"{n}/2") for n in range(2)]
    writers, sampler = [each.writer() for each in rigs], FakeSampler(rigs, {"w": 4})
    for _ in range(200):
        for writer, steps in zip(writers, (3, 1), strict=True):
            writer.write(chunk(steps))
        assert sampler.next()
    sampler.close()
    alone = FakeSampler(rigs, {"w": 4})
    alone.cut(alone.merger.inboxes[0])
    assert alone.next()
