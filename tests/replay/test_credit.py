import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from millpond_actor.settings import ActorSettings, Assignment, EnvSettings, Side
from millpond_core.client.run import RunClient
from millpond_core.policies.settings import PolicySettings
from millpond_replay.flow.leases import Leases
from support import PLUGIN, WEIGHTS, chunk, eventually, table_status


def fleet(client, actors, updates, size=64, skip=0.0, takes=1, **sampling):
    """Threads that step for random whiles, and a learner. Gives the batches, with their lags."""
    numbers, chunks = itertools.count(), [0] * actors

    def act(number):
        rng = np.random.default_rng(number)
        with client.writer("paths", lanes=4, chunk_length=8) as writer:
            while writer.next_policy():
                time.sleep(rng.uniform(0, 0.01))
                shape = writer.credit, 4
                flags = {"skip": rng.random(shape) < skip, "terminated": rng.random(shape) < 0.05}
                writer.write(chunk(*shape, start=100 * next(numbers), **flags))
                chunks[number] += 1

    taken = []
    with ThreadPoolExecutor(actors) as pool:
        running = [pool.submit(act, number) for number in range(actors)]
        try:
            eventually(lambda: client.status()["waiting_actors"] == actors)
            batches = client.sample("paths", size, timeout=30, **sampling)
            for _ in range(updates):
                version = client.publish(WEIGHTS)
                for batch in itertools.islice(batches, takes):
                    taken.append((batch, version - batch.info.version[batch.info.mask].min()))
        finally:
            client.finish()
    assert [each.result() for each in running] == [None] * actors
    served = [id for batch, _ in taken for id in batch["id"][batch.info.mask].tolist()]
    assert len(served) == len(set(served)) == table_status(client)["sampled_steps"]
    return max(lag for _, lag in taken), chunks


@pytest.mark.parametrize("actors", [1, 8])
@pytest.mark.parametrize("max_lag", [0, 1, 3])
def test_credit_keeps_any_number_of_actors_from_making_stale_steps(actors, max_lag, serve):
    client = serve(max_lag=max_lag)
    lag, chunks = fleet(client, actors, updates=40)
    assert lag <= max_lag
    assert table_status(client)["dropped_steps"]["stale"] == 0
    assert min(chunks) >= max(chunks) / 3


@pytest.mark.parametrize("actors", [1, 8])
@pytest.mark.parametrize(
    ("settings", "learner"),
    [
        ({"max_lag": 1}, {"skip": 0.1}),
        ({"max_lag": 1}, {"size": 50}),
        ({"max_lag": 0}, {"takes": 3}),
        ({"max_lag": 0}, {"length": 8, "skip": 0.1}),
        ({"max_lag": 0, "whole_episodes": True}, {"size": None}),
        ({"max_lag": 1, "whole_episodes": True}, {"size": None}),
        ({"capacity": 70}, {"skip": 0.1}),
    ],
    ids=str,
)
def test_nothing_goes_stale_or_hangs_in_other_ways_of_learning(settings, learner, actors, serve):
    client = serve(**settings)
    fleet(client, actors, updates=20, **learner)
    assert table_status(client)["dropped_steps"]["stale"] == 0


def test_a_shortfall_from_skipped_rows_is_granted_as_a_shorter_chunk(serve):
    client = serve(max_lag=0)
    batches = client.sample("paths", 32, timeout=30)
    client.publish(WEIGHTS)
    writer = client.writer("paths", lanes=4, chunk_length=8, timeout=1)
    writer.next_policy()
    assert writer.credit == 8
    writer.write(chunk(8, 4, skip=np.arange(32).reshape(8, 4) < 5))
    writer.next_policy()
    assert writer.credit == 2
    writer.write(chunk(2, 4))
    next(batches)
    with pytest.raises(TimeoutError, match="next policy"):
        writer.next_policy()
    client.publish(WEIGHTS)
    assert (writer.next_policy().version, writer.credit) == (2, 8)
    assert table_status(client)["dropped_steps"]["stale"] == 3


def test_a_batch_waits_for_older_steps_that_could_not_wait_for_the_next(serve):
    client = serve(max_lag=1, lease_seconds=100)
    batches = client.sample("paths", 4, timeout=0.3)
    slow, quick = (client.writer("paths", lanes=1, chunk_length=4) for _ in range(2))
    for writer in (slow, quick):
        client.publish(WEIGHTS)
        writer.next_policy()
    quick.write(chunk(4, start=4))
    with pytest.raises(TimeoutError, match="have promised 4 steps"):
        next(batches)
    slow.write(chunk(4))
    slow.flush()
    assert next(batches)["id"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("shared_memory", [False, True])
def test_an_actor_asks_once_for_its_next_credit_before_its_chunk_leaves(
    serve, monkeypatch, shared_memory
):
    asked, ask = [], Leases.ask

    def note(leases, writer, request):
        asked.append((request.after_sequence, writer.answered))
        ask(leases, writer, request)

    monkeypatch.setattr(Leases, "ask", note)
    learner = serve()
    learner.publish(WEIGHTS)
    with (
        RunClient(learner.server.address, shared_memory=shared_memory) as actor,
        actor.actor_writer("main", ["paths"], lanes=1, chunk_length=4, env_failures=0) as writer,
    ):
        for start in (0, 4, 8):
            writer.next_policy()
            assert writer.credit == 4
            writer.write(chunk(4, start=start))
            writer.flush()
    # Each pair is the chunk that the credit is to follow, and the last one that was stored by then.
    assert asked == [(0, 0), (1, 0), (2, 1), (3, 2)]
    assert next(learner.sample("paths"))["id"].tolist() == list(range(12))


def test_a_frozen_actors_credit_goes_to_another_and_its_steps_are_still_kept(serve, launch):
    client = serve(max_lag=0, lease_seconds=1)
    env = EnvSettings(id="Counter", lanes=2, kwargs={"freeze_at": 2})
    job = Assignment(
        env,
        ActorSettings(chunk_length=4),
        [Side("main", PolicySettings(kind="tally"), ["paths"])],
        0,
    )
    client.announce(job.to_json())
    batches = client.sample("paths", 8, timeout=60)
    client.publish({})
    frozen = launch("actor", "--server", client.server.address, "--plugin", PLUGIN)
    eventually(lambda: table_status(client)["credited_steps"] == 8)

    with client.writer("paths", lanes=2, chunk_length=4, timeout=60) as other:
        other.next_policy()
        status = table_status(client)
        assert (other.credit, status["expired_leases"], status["inserted_steps"]) == (4, 1, 0)

    eventually(lambda: frozen.send_signal(signal.SIGCONT) or table_status(client)["inserted_steps"])
    assert next(batches)["obs"].ravel().tolist() == [0, 1, 2, 0] * 2
    client.finish()
    assert frozen.wait(60) == 0
