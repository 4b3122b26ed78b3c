import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from millpond import Client, RunFinishedError
from support import WEIGHTS, chunk, eventually

WRITERS, ROUNDS, LENGTH = 200, 6, 8


@pytest.mark.parametrize("takes_credit", [True, False], ids=["by credit", "by room"])
def test_200_writers_are_all_served_and_none_starves(takes_credit, serve):
    """Each has a connection of its own, and the table has room for only a tenth of them."""
    learner = serve(capacity=160, max_lag=1, lease_seconds=100)
    done = threading.Event()

    def write(number):
        with (
            suppress(RunFinishedError),
            Client(learner.server.address) as client,
            client.writer("paths", lanes=1, chunk_length=LENGTH) as writer,
        ):
            start = number * 10**6
            while writer.next_policy() if takes_credit else not done.is_set():
                length = writer.credit or LENGTH
                writer.write(chunk(length, start=start))
                writer.flush()
                start += length

    served = []
    with ThreadPoolExecutor(WRITERS) as pool:
        running = [pool.submit(write, number) for number in range(WRITERS)]
        try:
            eventually(lambda: learner.totals()["waiting_actors"] == WRITERS)
            assert len(learner.status()["fleet"]) == WRITERS
            batches = learner.sample("paths", 80, timeout=60)
            while len(served) < WRITERS * ROUNDS * LENGTH:
                learner.publish(WEIGHTS)
                served += next(batches)["id"].tolist()
        finally:
            done.set()
            learner.finish()
    assert [each.result() for each in running] == [None] * WRITERS
    steps = Counter(id // 10**6 for id in served)
    assert sorted(served) == [n * 10**6 + i for n in range(WRITERS) for i in range(steps[n])]
    assert min(steps[number] for number in range(WRITERS)) >= ROUNDS * LENGTH * 2 / 3
    assert learner.status()["tables"]["paths"]["dropped_steps"]["stale"] == 0
