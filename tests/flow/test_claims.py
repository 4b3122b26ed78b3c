"""Batches that a learner claims, so that it need not wait for its publish to be answered."""

import random
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import pytest
from gymnasium.spaces import Box, Discrete

from flow_rig import Rig
from millpond import PathTable, Server
from millpond.config import sources
from millpond.config.config import Config
from millpond_core.client import table_sampler
from millpond_core.client.learner_sampler import LearnerSampler
from millpond_core.client.publisher import Publisher
from millpond_core.client.run import RunClient
from millpond_core.client.table_sampler import TableSampler
from millpond_core.policies.spaces import Spaces
from millpond_learner.algorithms.factory import make_algorithm
from millpond_learner.feeding import promise_publishes_if_safe
from millpond_replay.rpc.links import LinkRequests
from support import WEIGHTS, chunk, eventually, table_status


def training_on_a_first_batch(max_lag):
    """Has a sampler that took steps 0 and 1 under version 1, and has claimed three more batches."""
    rig = Rig(max_lag=max_lag)
    sampler = rig.sampler(2, id="s", prefetch=3, shares_memory=True)
    rig.writer().write(chunk(8), version=rig.publish())
    assert sampler.next() == [0, 1]
    rig.do(rig.broker.samplers.claim, sampler.session, 4)
    return rig, sampler


@pytest.mark.parametrize(("max_lag", "granted"), [(0, 0), (1, 1), (2, 2), (None, 3)])
def test_claimed_batches_are_granted_as_far_as_they_will_be_fresh(max_lag, granted):
    _, sampler = training_on_a_first_batch(max_lag)
    assert sampler.said == ["granted 2", "granted 3", "granted 4"][:granted]


def test_a_batch_is_not_granted_if_older_steps_on_their_way_need_its_turn():
    rig = Rig(max_lag=2)
    sampler = rig.sampler(2, id="s", shares_memory=True)
    slow, quick = rig.writer(), rig.writer()
    rig.publish()
    slow.ask(lanes=1, length=2)
    quick.write(chunk(4, start=2), version=rig.publish())
    assert sampler.next() == [2, 3]
    # The next turn is under version 3, which is the last that steps of version 1 are fresh for.
    rig.do(rig.broker.samplers.claim, sampler.session, 2)
    assert "granted 2" not in sampler.said
    slow.write(chunk(2), version=1)
    rig.publish()
    assert sampler.next() == [0, 1]
    assert rig.status()["dropped_steps"]["stale"] == 0


def test_a_batch_that_is_not_claimed_is_not_granted():
    rig = Rig()
    sampler = rig.sampler(2, prefetch=3, shares_memory=True)
    rig.writer().write(chunk(6))
    rig.do(rig.broker.samplers.claim, sampler.session, 1)
    assert sampler.said == ["granted 1"]


def test_a_claim_covers_batches_that_are_yet_to_be_sent():
    rig = Rig()
    sampler = rig.sampler(2, prefetch=3, shares_memory=True)
    rig.do(rig.broker.samplers.claim, sampler.session, 2**64 - 1)
    rig.writer().write(chunk(4))
    assert sampler.said == ["granted 1", "granted 2"]


@pytest.mark.parametrize("use_comes_first", [False, True])
def test_it_makes_no_difference_whether_a_use_overtakes_the_publish_before_it(use_comes_first):
    rig, sampler = training_on_a_first_batch(max_lag=1)
    events = [rig.publish, lambda: rig.do(rig.broker.samplers.used, sampler.session, 0.0, 2)]
    for event in reversed(events) if use_comes_first else events:
        event()
    status = rig.status()
    assert (status["sampled_steps"], status["policy_lag"]) == (4, 1)
    assert sampler.said == ["granted 2"]  # The third batch would be two versions old.


def test_a_take_counts_the_uses_whose_version_never_came():
    rig, sampler = training_on_a_first_batch(max_lag=1)
    rig.do(rig.broker.samplers.used, sampler.session, 0.0, 99)
    assert rig.status()["sampled_steps"] == 2
    rig.do(rig.broker.samplers.take, sampler.session, 3, 10)
    assert rig.status()["sampled_steps"] == 6


def test_a_sampler_that_leaves_gives_back_the_granted_batches_that_it_did_not_use():
    rig, sampler = training_on_a_first_batch(max_lag=None)
    rig.do(rig.broker.samplers.used, sampler.session, 0.0, 2)
    rig.do(rig.broker.samplers.leave, sampler.session)
    assert rig.sampler(None).next() == [4, 5, 6, 7]


# With a real server


def learner_sampler(client):
    client.promise_a_publish_per_batch("paths", "main")
    sampler = client.sample("paths", 2, timeout=60)
    assert isinstance(sampler, LearnerSampler)
    return sampler


def test_closing_a_learners_sampler_loses_no_granted_batch(serve):
    client = serve(max_lag=1)
    with client.writer("paths") as writer:
        writer.write(chunk(6), version=client.publish(WEIGHTS))
    with learner_sampler(client) as batches:
        assert next(batches)["id"].tolist() == [0, 1]
        eventually(lambda: batches._granted)
    assert next(client.sample("paths"))["id"].tolist() == [2, 3, 4, 5]


def test_a_wait_for_a_grant_counts_as_blocked_though_the_server_was_not_asked(serve, monkeypatch):
    monkeypatch.setattr(table_sampler, "_QUIET_WAIT_SECONDS", 30)
    client = serve()
    with client.writer("paths") as writer:
        writer.write(chunk(2))
        batches = learner_sampler(client)
        next(batches)
        before = table_status(client)["sampler_blocked_seconds"]
        monkeypatch.setattr(TableSampler, "_send_take", Mock(side_effect=AssertionError))
        late_write = threading.Timer(0.5, writer.write, [chunk(2, start=2)])
        late_write.start()
        assert next(batches)["id"].tolist() == [2, 3]
        late_write.join()
    eventually(lambda: table_status(client)["sampler_blocked_seconds"] > before + 0.25)


@pytest.mark.parametrize("ends_with", ["a cut", "a stop"])
@pytest.mark.parametrize("is_used_unheard", [False, True])
def test_a_granted_batch_comes_back_as_the_call_breaks_unless_it_was_used(
    ends_with, is_used_unheard, monkeypatch
):
    table = PathTable("paths", device="cpu")
    table.write(chunk(8))
    with ExitStack() as running:
        server = running.enter_context(Server([table], "127.0.0.1:0"))
        with RunClient(server.address) as client:
            batches = learner_sampler(client)
            served = next(batches)["id"].tolist()
            eventually(lambda: len(batches._granted) == 2)
            if is_used_unheard:
                monkeypatch.setattr(LinkRequests, "_handle_what_may_be", LinkRequests._pause)
                served += next(batches)["id"].tolist()
            if ends_with == "a cut":
                batches._stream._call.cancel()
                eventually(lambda: table_status(client)["samplers"] == 0)
            running.close()
            assert batches._use_granted() is None
    assert served + table.sample()["id"].tolist() == list(range(8))


def test_a_learner_whose_grant_is_taken_back_waits_for_its_publish_before_it_asks(
    serve, monkeypatch
):
    client, waits = serve(), []
    with client.writer("paths") as writer:
        writer.write(chunk(8), version=client.publish(WEIGHTS))
    with learner_sampler(client) as batches:
        next(batches)
        eventually(lambda: len(batches._granted) == 2)
        monkeypatch.setattr(Publisher, "wait_for_answers", lambda *_, **__: not waits.append(1))
        with batches._stream.lock:  # The sampler then learns of the cut only as it uses a grant.
            batches._stream._link_reader._link.cut()
            assert next(batches)["id"].tolist() == [2, 3]
    assert waits


def test_a_learner_whose_link_keeps_being_cut_gets_every_step_once(serve):
    client, chance, served = serve(), random.Random(0), []
    with client.writer("paths") as writer:
        writer.write(chunk(400))
    with learner_sampler(client) as batches:
        for _ in range(200):
            served += next(batches)["id"].tolist()
            client.publish_ahead(WEIGHTS, name="main")
            time.sleep(chance.random() / 500)
            if chance.random() < 0.1 and (reader := batches._stream._link_reader):
                reader._link.cut()
    assert served == list(range(400))


@pytest.mark.parametrize(("method", "kind"), [("loss", LearnerSampler), ("update", TableSampler)])
def test_only_an_algorithm_that_surely_publishes_for_each_batch_gets_them_early(
    serve, method, kind
):
    client, job = serve(), Config.parse(sources.read("cartpole")).job("main", Path())
    algorithm = make_algorithm(job, Spaces(Box(-1, 1, (3,)), Discrete(2)), "cpu", example=None)
    algorithm.__class__ = type("Own", (type(algorithm),), {method: lambda *_: None})
    promise_publishes_if_safe(client, job, algorithm)
    assert type(client.sample("paths", 2)) is kind


@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize("max_lag", [0, 1, 3])
def test_a_learner_that_publishes_ahead_keeps_to_max_lag(serve, max_lag, shared_memory):
    """Steps of every age are on offer, so only the table keeps the learner from stale ones."""
    actor, chance, served = serve(max_lag=max_lag), random.Random(0), []
    with (
        RunClient(actor.server.address, shared_memory=shared_memory) as learner,
        actor.writer("paths") as writer,
        learner_sampler(learner) as batches,
    ):
        version = learner.publish(WEIGHTS)
        for update in range(40):
            writer.write(chunk(8, start=8 * update), version=version)
            for _ in range(chance.choice([1, 1 + max_lag])):
                batch = next(batches)
                assert version - batch.info.version.min() <= max_lag
                assert batches.policy_lag == (version - batch.info.version).double().mean()
                served += batch["id"].tolist()
                version = learner.publish_ahead(WEIGHTS, name="main")
            eventually(lambda: actor.status()["policy_versions"]["main"] == version)  # noqa: B023
    assert len(served) == len(set(served)) == table_status(actor)["sampled_steps"]


def test_the_last_policy_arrives_before_the_run_finishes(serve):
    client = serve()
    client.publish(WEIGHTS)
    watcher = client.watch()
    assert next(watcher).version == 1
    for _ in range(10):
        client.publish_ahead(WEIGHTS, name="main")
    client.finish()
    assert [*watcher][-1].version == 11
