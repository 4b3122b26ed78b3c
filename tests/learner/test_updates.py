"""What the learner does around an algorithm's update."""

from contextlib import closing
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
from millpond_core.client.run import RunClient
from millpond_core.policies.base import make_policy
from millpond_core.policies.normalize import RunningMoments
from millpond_core.policies.spaces import Spaces
from millpond_learner import updates
from millpond_learner.algorithms.factory import make_algorithm
from millpond_learner.guard import Guard
from millpond_learner.optimizer import Optimizer
from millpond_learner.updates import StepCounter, Updater
from support import chunk, eventually, lane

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
    with closing(Updater(client, job, algorithm, Guard(algorithm), sampler, {})) as updater:
        assert updater.update().env_steps == 3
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
    with closing(Updater(client, job, algorithm, Guard(algorithm), sampler, {})) as updater:
        updater.update()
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
    return closing(Updater(client, job, algorithm, Guard(algorithm), sampler, {}))


@pytest.mark.parametrize(
    ("promises", "seconds", "calls"), [(False, 3600, 5), (True, 3600, 0), (True, 0, 5)]
)
def test_an_update_on_paths_reports_counts_that_include_its_own_batch(
    serve, monkeypatch, promises, seconds, calls
):
    """The status that comes with a `LearnerSampler`'s batch saves a call, unless it is too old."""
    monkeypatch.setattr(updates, "_STATUS_SECONDS", seconds)
    monkeypatch.setattr(updates, "_FULL_STATUS_SECONDS", 3600)
    client = serve()
    monkeypatch.setattr(client, "totals", Mock(wraps=client.totals))
    if promises:
        client.promise_a_publish_per_batch("paths", "main")
    with client.writer("paths") as writer, path_updater(client, client.sample("paths", 2)) as ours:
        for steps in range(2, 12, 2):
            writer.write(chunk(2))
            update = ours.update()
            assert update.env_steps == update.status["tables"]["paths"]["inserted_steps"] == steps
    assert client.totals.call_count == calls


def test_no_count_goes_back_from_a_fetched_status_to_that_of_an_earlier_grant(serve, monkeypatch):
    monkeypatch.setattr(updates, "_STATUS_SECONDS", 3600)
    client, found = serve(), []
    client.promise_a_publish_per_batch("paths", "main")
    with client.writer("paths") as writer:
        writer.write(chunk(6))
        with client.sample("paths", 2) as sampler, path_updater(client, sampler) as updater:
            updater.update()
            eventually(lambda: len(sampler._granted) == 2)
            writer.write(chunk(1))
            writer.flush()
            for seconds in (0, 3600):
                monkeypatch.setattr(updates, "_FULL_STATUS_SECONDS", seconds)
                found.append(updater.update().status["tables"]["paths"]["inserted_steps"])
    assert found == [7, 7]


def test_over_a_slow_link_a_rank_waits_for_each_publish_that_max_lag_counts(serve):
    """A rank's sampler does not say which version it trains, so only the wait keeps the order."""
    near = serve(max_lag=8)
    with near.writer("paths") as writer:
        writer.write(chunk(8))
    with (
        SlowLink(near.server.address, 0.025) as link,
        RunClient(link.address, shared_memory=False) as far,
        far.sample("paths", 2, prefetch=6, group="g", rank=0, world_size=1) as sampler,
        path_updater(far, sampler, prefetch=6) as updater,
    ):
        for version in (1, 2, 3):
            assert updater.update().policy_version == version
            assert near.status()["policy_versions"] == {"main": version}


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
    config = Config.parse(sources.read(preset, overrides | {"learners.main.batch_size": 64}))
    job = config.job("main", Path())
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


@pytest.mark.parametrize(("steps", "counted"), [(10**12, [2, 4, 4, 4, 10]), (9, [2, 4, 6, 8, 10])])
def test_quick_updates_share_a_status_unless_the_run_is_about_to_end(
    serve, monkeypatch, steps, counted
):
    client = serve(WindowTable("windows", 100, window=1, device="cpu"))
    sections = sources.read("cartpole-dqn")
    sections["run"]["steps"] = steps
    job = Config.parse(sections).job("main", Path())
    policy = Policy(BOX, BOX, PolicySettings())
    policy.layer = torch.nn.Linear(1, 1)
    algorithm = TakingOne(policy, job.learner)
    writer, sampler = client.writer("windows"), client.sample("windows", 1)
    found = []
    with closing(Updater(client, job, algorithm, Guard(algorithm), sampler, {})) as updater:
        for seconds in (3600, 3600, 3600, 3600, 0):
            monkeypatch.setattr(updates, "_STATUS_SECONDS", seconds)
            writer.write(chunk(2))
            writer.flush()
            found.append(updater.update().env_steps)
    assert found == counted
