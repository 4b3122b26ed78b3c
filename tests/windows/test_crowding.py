"""Writers whose lanes together would overwrite their windows before those had filled."""

import numpy as np
import pytest

from flow_rig import Rig
from millpond import ChunkError, WindowTable
from support import WEIGHTS, chunk

LANES, WINDOW, CAPACITY = 64, 64, 50_000
MOST_WRITERS = 12  # 63 steps of 13 * 64 lanes are 52,416.
CURE = "raise its capacity to 53248 or more"


def crowded(capacity=CAPACITY):
    return Rig(WindowTable("w", capacity, window=WINDOW, device="cpu", seed=0))


def steps(random):
    """A chunk whose episodes end at one step in 166, so that 32% of windows have an end."""
    return chunk(8, LANES, values=False, terminated=random.random((8, LANES)) < 1 / 166)


def test_the_writer_that_is_one_too_many_is_refused_with_the_capacity_that_it_needs():
    rig, random = crowded(), np.random.default_rng(0)
    writers = [rig.writer() for _ in range(MOST_WRITERS + 1)]
    for writer in writers:
        writer.write(steps(random))
    *accepted, (refusal,) = (writer.answers for writer in writers)
    assert accepted == [[1]] * MOST_WRITERS
    assert "832 lanes, 64 of this writer and 768 of others" in refusal.reason
    assert CURE in refusal.reason


def test_an_actor_that_is_one_too_many_waits_until_another_leaves():
    rig = crowded()
    rig.publish()
    *others, last = (rig.writer() for _ in range(MOST_WRITERS + 1))
    assert [writer.ask(LANES, 8) for writer in (*others, last)] == [8] * MOST_WRITERS + [0]
    (notice,) = last.notices
    assert CURE in notice
    others[0].leave()
    assert [length for length, *_ in last.credits] == [8]


def test_a_waiting_writer_says_why(serve, caplog):
    client = serve(WindowTable("w", 100, window=11))
    client.publish(WEIGHTS)
    first, second = (client.writer("w", lanes=8, timeout=0.2) for _ in range(2))
    first.next_policy()
    with pytest.raises(TimeoutError, match="16 lanes.*raise its capacity to 176 or more"):
        second.next_policy()
    assert "waiting for another writer to leave: 16 lanes" in caplog.text
    first.write(chunk(2, 8))
    with pytest.raises(ChunkError, match="raise its capacity to 176"):
        second.write(chunk(2, 8))


@pytest.mark.parametrize(("capacity", "is_biased"), [(CAPACITY, True), (10 * CAPACITY, False)])
def test_a_table_warns_if_and_only_if_it_draws_too_many_ends(capacity, is_biased, caplog):
    table = WindowTable("w", capacity, window=WINDOW, device="cpu", seed=0)
    random = np.random.default_rng(0)
    for _ in range(capacity // (8 * LANES * MOST_WRITERS) + 10):
        for writer in range(MOST_WRITERS):
            table.write(steps(random), writer=writer)
    with_an_end = table.sample(4000, fields="terminated")["terminated"].any(1).float().mean()
    assert with_an_end > 0.8 if is_biased else with_an_end == pytest.approx(0.33, abs=0.04)
    assert ("too many ends of episodes: raise its capacity" in caplog.text) == is_biased
