"""Credit: how much there is, who gets it, and when it is taken back."""

import pytest

from flow_rig import Rig
from millpond import WindowTable
from support import chunk


def started(batch_size=8, **settings):
    """A rig with a first policy, and its sampler."""
    rig = Rig(**settings)
    sampler = rig.sampler(batch_size)
    rig.publish()
    return rig, sampler


def test_credit_waits_for_a_first_policy_and_carries_each_version_once():
    rig = Rig()
    writer = rig.writer()
    assert writer.ask(lanes=1, length=4) == 0
    rig.publish()
    writer.ask(lanes=1, length=4)
    rig.publish()
    writer.ask(lanes=1, length=4)
    assert writer.credits == [(4, 1, b"weights"), (4, 1, None), (4, 2, b"weights")]


@pytest.mark.parametrize("max_lag", [0, 1, 3])
def test_credit_covers_the_batch_that_is_due_and_one_for_each_version_of_lag(max_lag):
    rig, _ = started(max_lag=max_lag)
    granted = [rig.writer().ask(lanes=2, length=2) for _ in range(10)]
    lucky = 2 * (max_lag + 1)
    assert granted == [2] * lucky + [0] * (10 - lucky)
    assert rig.status()["credited_steps"] == 8 * (max_lag + 1)


def test_without_max_lag_credit_is_limited_only_by_room():
    rig, _ = started(capacity=20)
    assert [rig.writer().ask(lanes=1, length=8) for _ in range(3)] == [8, 8, 0]


def test_writers_get_credit_in_the_order_in_which_they_asked():
    rig, sampler = started(max_lag=0)
    writers = [rig.writer() for _ in range(3)]
    for writer in writers:
        writer.ask(lanes=1, length=8)
    turns = []
    for _ in range(6):
        (holder,) = [each for each in writers if each.session.leases]
        turns.append(writers.index(holder))
        holder.write(chunk(8), version=holder.credits[-1][1])
        holder.ask(lanes=1, length=8)
        sampler.next()
        rig.publish()
    assert turns == [0, 1, 2, 0, 1, 2]


def test_a_lease_that_runs_out_goes_to_another_writer_and_its_late_chunk_is_still_stored():
    rig, _ = started(max_lag=0, lease_seconds=10)
    hung, other = rig.writer(), rig.writer()
    assert (hung.ask(lanes=1, length=8), other.ask(lanes=1, length=8)) == (8, 0)
    rig.wait(9.99)
    assert (other.credits, rig.status()["expired_leases"]) == ([], 0)
    rig.wait(0.01)
    assert (other.credits, rig.status()["expired_leases"]) == ([(8, 1, b"weights")], 1)
    hung.write(chunk(8), version=1)
    assert (hung.answers, rig.status()["inserted_steps"]) == ([1], 8)


def test_a_slow_writer_earns_leases_up_to_twice_as_long_each_time():
    rig, _ = started(lease_seconds=10)
    writer, expired = rig.writer(), []
    for _ in range(4):  # Its leases are of 10, 20, 40 and 80 seconds.
        writer.ask(lanes=1, length=1)
        rig.wait(35)
        writer.write(chunk(1))
        expired.append(rig.status()["expired_leases"])
    assert expired == [1, 2, 2, 2]


def test_a_lease_whose_steps_would_be_stale_is_dropped_without_counting_as_expired():
    rig, _ = started(max_lag=0)
    rig.writer().ask(lanes=1, length=8)
    rig.publish()
    assert (rig.status()["credited_steps"], rig.status()["expired_leases"]) == (0, 0)


def test_the_credit_of_a_writer_that_goes_is_granted_again_at_once():
    rig, _ = started(max_lag=0)
    first, second = rig.writer(resumes=True), rig.writer()
    first.ask(lanes=1, length=8)
    second.ask(lanes=1, length=8)
    first.lose_connection()
    assert [length for length, *_ in second.credits] == [8]


def test_a_window_tables_limiter_counts_the_steps_that_are_promised():
    rig = Rig(WindowTable("w", 100, samples_per_insert=1, tolerance=4, device="cpu"))
    rig.publish()
    rig.writer().write(chunk(1))
    # Samplers may fall 4 draws behind: 0 are owed, then 3, and then 6.
    assert [rig.writer().ask(lanes=1, length=3) for _ in range(3)] == [3, 3, 0]


def test_a_restored_policy_gets_credit_only_for_steps_that_would_outlast_a_publish():
    rig = Rig(max_lag=1)
    rig.publish()
    rig.broker.feeds["paths"].note_restored()
    rig.sampler(8)
    assert [rig.writer().ask(lanes=1, length=8) for _ in range(2)] == [8, 0]
