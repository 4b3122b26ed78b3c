"""Writers' calls: their answers, their turns, and the lanes that outlive a call."""

import pytest

from flow_rig import Rig
from millpond import ConfigError, MillpondError, PathTable, ServerUnavailableError, WindowTable
from millpond_core.system.run_info import RunInfo
from support import chunk, lane


def test_a_chunk_that_is_sent_again_is_acknowledged_and_stored_once():
    rig = Rig()
    first = rig.writer("w", resumes=True)
    first.write(chunk(2))
    first.lose_connection()
    second = rig.writer("w", resumes=True)
    second.write(chunk(2), sequence=1)
    second.write(chunk(2, start=2))
    assert (first.answers, second.answers) == ([1], [1, 2])
    assert rig.sampler(None).next() == [0, 1, 2, 3]


@pytest.mark.parametrize(("away", "open_steps"), [(29.9, 3), (30.0, 0)])
def test_an_absent_writers_lanes_stay_open_for_exactly_the_grace_time(away, open_steps):
    rig = Rig(whole_episodes=True, server={"writer_grace_seconds": 30})
    writer = rig.writer(resumes=True)
    writer.write(chunk(3))
    writer.lose_connection()
    rig.wait(away)
    assert (rig.status()["open_steps"], rig.status()["ready_steps"]) == (open_steps, 3 - open_steps)


def test_a_writer_that_is_back_in_time_keeps_its_lanes_past_the_grace_time():
    rig = Rig(whole_episodes=True, server={"writer_grace_seconds": 30})
    writer = rig.writer("w", resumes=True)
    writer.write(chunk(3))
    writer.lose_connection()
    rig.wait(20)
    rig.writer("w", resumes=True)
    rig.wait(1000)
    assert rig.status()["open_steps"] == 3


def test_a_second_call_with_one_id_ends_the_first():
    rig = Rig()
    first, second = rig.writer("w"), rig.writer("w")
    assert [type(error) for error in first.ended] == [ServerUnavailableError]
    assert (second.ended, len(rig.broker.writers.connected)) == ([], 1)


def test_a_writer_that_is_refused_as_it_opens_leaves_nothing_behind():
    rig = Rig(max_lag=1)
    with pytest.raises(ConfigError, match='this writer follows "other"'):
        rig.writer(policy="other")
    with pytest.raises(MillpondError, match="is not a policy's version"):
        rig.writer(version=2**61)
    assert rig.broker.writers.connected == {}


def test_writers_take_turns_for_room_and_a_small_chunk_does_not_overtake_a_large_one():
    rig = Rig(capacity=4)
    large, small = rig.writer(), rig.writer()
    large.write(chunk(3))
    large.write(chunk(3, start=10))
    large.write(chunk(3, start=20))
    small.write(chunk(1, start=30))  # It would fit, but the large writer was waiting first.
    assert (large.answers, small.answers) == ([1], [])
    sampler = rig.sampler(1, prefetch=1)
    assert [sampler.next()[0] for _ in range(10)] == [0, 1, 2, 10, 11, 12, 30, 20, 21, 22]


def test_a_writer_that_leaves_is_ended_only_once_its_chunks_have_their_answers():
    rig = Rig(capacity=2)
    writer = rig.writer()
    writer.write(chunk(2))
    writer.write(chunk(2, start=2))
    writer.leave()
    assert writer.ended == []
    rig.sampler(2).next()
    assert (writer.answers, writer.ended) == ([1, 2], [None])


def test_the_end_of_the_run_answers_all_that_wait():
    rig = Rig(capacity=2)
    rig.publish()
    full, idle = rig.writer(), rig.writer()
    full.write(chunk(2))
    full.write(chunk(2))
    sampler = rig.sampler(2, prefetch=1)
    rig.do(rig.broker.run.update, RunInfo(finished=True))
    idle.ask(lanes=1, length=2)
    assert (full.answers[1].run_finished, idle.run_finished, idle.credits) == (True, True, [])
    assert (sampler.next(), sampler.next(), sampler.ended) == ([0, 1], None, [None])


def test_a_chunk_in_doubt_enters_a_window_table_and_is_counted_as_lost_by_a_path_table():
    rig = Rig(PathTable("paths"), WindowTable("windows", 10))
    rig.writer().write(chunk(3, terminated=lane(0, 0, 1)), in_doubt=True)
    paths, windows = rig.status("paths"), rig.status("windows")
    assert (paths["ready_steps"], paths["dropped_steps"]["server_lost"]) == (0, 3)
    assert windows["ready_steps"] == 3


def test_time_spent_waiting_is_counted_to_the_second():
    rig = Rig(capacity=2)
    sampler, writer = rig.sampler(2), rig.writer()
    sampler.next()
    rig.wait(3)
    for _ in range(3):
        writer.write(chunk(2))
    rig.wait(5)
    assert (rig.status()["sampler_blocked_seconds"], rig.status()["writer_blocked_seconds"]) == (
        3,
        5,
    )
