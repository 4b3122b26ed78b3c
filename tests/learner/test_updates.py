"""What the learner does around an algorithm's update."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from slow_link import SlowLink

from millpond import Algorithm, PathTable, Policy, PolicySettings, WindowTable
from millpond.config import sources
from millpond.config.config import Config
from millpond_core.client.connection import Connection
from millpond_core.client.run import RunClient
from millpond_core.policies.base import make_policy
from millpond_core.policies.networks.normalize import RunningMoments
from millpond_core.policies.spaces.supported import Spaces
from millpond_learner import updates
from millpond_learner.algorithms.factory import make_algorithm
from millpond_learner.algorithms.guard import Guard
from millpond_learner.algorithms.optimizer import Optimizer
from millpond_learner.updates import StepCounter, Updater
from support import chunk, lane

BOX = spaces.Box(-1, 1, (3,))


class TakingOne(Algorithm):
    """Takes one batch for each update, and learns nothing."""

    def update(self, batches, progress):
        self.batch = next(batches)
        return {}


def test_padding_is_neither_counted_nor_shown_to_the_normalisers(serve):
    seen = []

    class Watching(Policy):
        def observe(self, batch):
            seen.append(batch)

    client = serve()
    with client.writer("paths") as writer:
        writer.write(chunk(3, start=1, truncated=lane(0, 1, 0), censored=lane(0, 1, 0)))
    job = Config.parse(sources.read("cartpole")).job("main", Path())
    policy = Watching(BOX, BOX, PolicySettings())
    policy.layer = torch.nn.Linear(1, 1)
    algorithm = TakingOne(policy, job.learner)
    sampler = client.sample("paths", 8, length=8)
    assert Updater(client, job, algorithm, Guard(algorithm), sampler, {}).update().env_steps == 3
    assert algorithm.batch["id"].shape == (8, 1)
    assert seen[0]["id"].equal(torch.tensor([1, 2, 3]))


def test_a_built_in_normaliser_takes_in_censored_steps_of_a_window_but_not_its_padding(serve):
    client = serve(WindowTable("windows", 100, window=4, stride="episode", device="cpu"))
    obs = np.array([1, 2, 6], np.float32).repeat(3).reshape(3, 1, 3)
    with client.writer("windows") as writer:
        writer.write(chunk(3, obs=obs, truncated=lane(0, 0, 1), censored=lane(0, 0, 1)))
    job = Config.parse(sources.read("cartpole-dqn")).job("main", Path())
    policy = make_policy(job.policy, Spaces(BOX, spaces.Discrete(2)))
    algorithm = TakingOne(policy, job.learner)
    sampler = client.sample("windows", 1)
    Updater(client, job, algorithm, Guard(algorithm), sampler, {}).update()
    assert algorithm.batch.info.mask.tolist() == [[True, True, False, False]]
    (moments,) = (each for each in policy.modules() if isinstance(each, RunningMoments))
    assert moments.count.tolist() == [3, 3, 3]
    assert moments.mean.tolist() == [3, 3, 3]


def path_updater(client, sampler, **learner):
    config = sources.read("cartpole")
    config["learners"]["main"] |= learner
    job = Config.parse(config).job("main", Path())
    policy = Policy(BOX, BOX, PolicySettings())
    policy.layer = torch.nn.Linear(1, 1)
    algorithm = TakingOne(policy, job.learner)
    return Updater(client, job, algorithm, Guard(algorithm), sampler, {})


def test_an_update_reports_counts_that_include_its_own_batch_and_asks_for_none(serve, monkeypatch):
    client = serve()
    monkeypatch.setattr(Connection, "totals", Mock(side_effect=AssertionError))
    updater = path_updater(client, client.sample("paths", 2))
    with client.writer("paths") as writer:
        for steps in range(2, 12, 2):
            writer.write(chunk(2))
            update = updater.update()
            assert update.env_steps == update.status["tables"]["paths"]["inserted_steps"] == steps


def test_over_a_slow_link_a_learner_that_waits_for_no_publish_keeps_to_max_lag(serve):
    near = serve(max_lag=2)
    with (
        SlowLink(near.server.address, 0.025) as link,
        RunClient(link.address, shared_memory=False) as far,
        near.writer("paths") as writer,
    ):
        writer.write(chunk(40), version=far.publish({}))
        updater = path_updater(far, far.sample("paths", 2, prefetch=16, timeout=0.5))
        assert [updater.update().policy_lag for _ in range(3)] == [0, 1, 2]
        with pytest.raises(TimeoutError, match="dropped 34 as stale"):
            updater.update()


def test_the_rate_of_steps_is_measured_from_the_first_batch_to_the_last():
    counter = StepCounter(steps=1000)
    counter.add(100, now=50.0)
    assert counter.steps_per_second is None
    counter.add(100, now=51.0)
    counter.add(200, now=52.0)
    assert (counter.steps, counter.steps_per_second) == (1400, 150)


@pytest.mark.parametrize("passes", [True, False])
@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("cartpole", {}),
        ("cartpole", {"policy.core": "gru"}),
        ("cartpole-impala", {}),
        ("cartpole-reinforce", {}),
        ("cartpole-dqn", {}),
        ("pendulum-sac", {}),
    ],
    ids=str,
)
def test_no_weight_moves_except_by_the_gradients_that_pass_apply(
    preset, overrides, passes, monkeypatch
):
    apply = Optimizer.apply

    def filtered(optimizer, gradient, *others):
        apply(optimizer, gradient * passes, *others)

    monkeypatch.setattr(Optimizer, "apply", filtered)
    small = {"learners.main.batch_size": 64, "learners.main.compile": False}
    job = Config.parse(sources.read(preset, overrides | small)).job("main", Path())
    actions = BOX if preset == "pendulum-sac" else spaces.Discrete(2)
    algorithm = make_algorithm(job, Spaces(BOX, actions), torch.device("cpu"), example=None)
    policy = algorithm.policy

    table = (PathTable if job.serves_once else WindowTable)("table", capacity=1000, device="cpu")
    obs = torch.randn(32 * 4, 3)
    with torch.no_grad():
        action, fields, _ = policy.act(obs, policy.initial_state(len(obs)))
    columns = {"obs": obs, "next_obs": obs, "action": action, "reward": obs[:, 0], **fields}
    columns = {name: each.unflatten(0, (32, 4)).numpy() for name, each in columns.items()}
    if "value" in columns:
        columns["next_value"] = columns["value"]
    columns["terminated"] = np.ones((32, 4), bool)
    columns["truncated"] = np.zeros((32, 4), bool)
    table.write(columns, **({"state": policy.initial_state(4)} if overrides else {}))

    class Batches:
        update_priorities = staticmethod(lambda keys, priorities: None)

        def __next__(self):
            return table.sample(**algorithm.sample_options())

    before = [each.clone() for each in policy.parameters()]
    algorithm.update(Batches(), 0)
    assert all(map(torch.equal, before, policy.parameters())) != passes


def test_a_learner_of_windows_counts_the_steps_that_are_stored(serve):
    table = WindowTable("windows", 100, samples_per_insert=0.5, tolerance=1, min_size=4)
    client = serve(table)
    job = Config.parse(sources.read("cartpole-dqn")).job("main", Path())
    policy = Policy(BOX, BOX, PolicySettings())
    policy.layer = torch.nn.Linear(1, 1)
    algorithm = TakingOne(policy, job.learner)
    writer, sampler = client.writer("windows"), client.sample("windows", 1)
    updater = Updater(client, job, algorithm, Guard(algorithm), sampler, {})
    writer.write(chunk(2))
    for stored in (4, 6, 8):
        writer.write(chunk(2))
        assert updater.update().env_steps == stored


def test_a_normaliser_sees_the_first_observation_of_each_transition():
    table = WindowTable("windows", 100, window=3, stride="episode", device="cpu")
    obs = np.array([1, 2, 6], np.float32).repeat(3).reshape(3, 1, 3)
    table.write(chunk(3, obs=obs, next_obs=obs + 1, truncated=lane(0, 0, 1)))
    job = Config.parse(sources.read("cartpole-dqn")).job("main", Path())
    algorithm = make_algorithm(job, Spaces(BOX, spaces.Discrete(2)), torch.device("cpu"), None)
    batch = table.sample(**algorithm.sample_options() | {"size": 5})
    assert (batch["obs"].shape, batch["next_obs"].unique().tolist()) == ((5, 1, 3), [7])
    updates.update_normalizers(algorithm.policy, batch)
    (moments,) = (each for each in algorithm.policy.modules() if isinstance(each, RunningMoments))
    assert (moments.count.tolist(), moments.mean.tolist()) == ([5, 5, 5], [1, 1, 1])
