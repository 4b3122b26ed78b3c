"""Batches that are sent ahead, and when a table takes them back."""

from flow_rig import Rig
from millpond import WindowTable
from millpond_replay.flow.queue_feed import PROTECTED_SECONDS
from support import chunk


def test_batches_go_ahead_up_to_the_prefetch_and_come_back_in_order_when_the_call_ends():
    rig = Rig()
    rig.writer().write(chunk(8))
    sampler = rig.sampler(2, prefetch=3)
    assert sampler.prefetched == [[0, 1], [2, 3], [4, 5]]
    sampler.next()
    sampler.close()
    assert rig.sampler(None).next() == [2, 3, 4, 5, 6, 7]


def test_a_batch_that_goes_stale_is_recalled_and_its_fresh_steps_are_sent_again():
    rig = Rig(max_lag=1)
    writer, sampler = rig.writer(), rig.sampler(4)
    writer.write(chunk(2), version=rig.publish())
    writer.write(chunk(2, start=2), version=rig.publish())
    assert sampler.prefetched == [[0, 1, 2, 3]]
    writer.write(chunk(2, start=4), version=rig.publish())
    assert (sampler.said, sampler.prefetched) == (["recall"], [[2, 3, 4, 5]])
    assert rig.status()["dropped_steps"]["stale"] == 2


def test_steps_of_an_older_version_recall_the_newer_ones_that_went_ahead_of_them():
    rig = Rig(max_lag=5)
    sampler, old, new = rig.sampler(2), rig.publish(), rig.publish()
    rig.writer().write(chunk(2, start=10), version=new)
    rig.writer().write(chunk(2), version=old)
    assert (sampler.said, sampler.prefetched) == (["recall"], [[0, 1], [10, 11]])


def test_an_idle_samplers_batches_are_recalled_for_one_that_waits():
    rig = Rig()
    idle = rig.sampler(2)
    rig.writer().write(chunk(2))
    assert (rig.sampler(2).next(), idle.said, idle.prefetched) == ([0, 1], ["recall"], [])


def test_a_batch_sent_to_a_waiting_sampler_is_safe_from_others_but_not_for_ever():
    rig = Rig()
    frozen, other = rig.sampler(2), rig.sampler(2)
    frozen.take()
    rig.writer().write(chunk(2))
    assert (frozen.said, other.next()) == (["again"], None)
    rig.wait(PROTECTED_SECONDS)
    assert frozen.prefetched == [[0, 1]]
    rig.wait(0.01)
    assert (frozen.prefetched, other.next()) == ([], [0, 1])


def test_a_take_is_starved_exactly_when_its_timeout_has_passed():
    rig = Rig()
    sampler = rig.sampler(2)
    sampler.take(timeout=5)
    rig.wait(4.99)
    assert sampler.said == []
    rig.wait(0.01)
    assert sampler.said[0].startswith('table "paths" is waiting for 2 steps')


def test_the_server_remembers_which_batch_a_sampler_took_last():
    rig = Rig()
    rig.writer().write(chunk(6))
    sampler = rig.sampler(2, id="s")
    sampler.next()
    sampler.next()
    sampler.close()
    assert rig.broker.records.last_taken == {"s": 2}


def test_a_window_table_draws_a_batch_for_each_that_is_used_and_never_recalls():
    rig = Rig(WindowTable("w", 10, device="cpu"))
    rig.writer().write(chunk(1, start=7))
    idle, busy = rig.sampler(3), rig.sampler(3)
    for _ in range(5):
        busy.use()
    assert (busy.got, len(busy.held), len(idle.held), idle.said) == ([[7] * 3] * 5, 2, 2, [])
    assert rig.status()["served_windows"] == {"ring": 15}
