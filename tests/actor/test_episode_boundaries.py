"""Real actors on a real server, with an environment that counts 0, 1, 2, 3."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from prometheus_client import CollectorRegistry

from millpond_actor.loop import run_actor
from millpond_actor.settings import ActorSettings, Assignment, EnvSettings, Side
from millpond_core.policies.settings import PolicySettings
from millpond_core.system.plugins import load_plugins
from support import PLUGIN

load_plugins([PLUGIN])
MODES = [None, "NextStep", "SameStep", "Disabled"]


def one_batch(client, mode, size, length=None, weights=None, policy=None, **kwargs):
    kwargs |= {"mode": mode} if mode else {}
    env = EnvSettings(id="CounterVector" if mode else "Counter", lanes=3, kwargs=kwargs)
    policy = PolicySettings(kind="tally", **policy or {})
    job = Assignment(env, ActorSettings(chunk_length=5), [Side("main", policy, ["paths"])], 0)
    client.announce(job.to_json())
    batches = client.sample("paths", size, length=length, timeout=30)
    client.publish(weights or {})
    with ThreadPoolExecutor(1) as pool:
        actor = pool.submit(run_actor, client, None, {}, CollectorRegistry())
        try:
            return next(batches)
        finally:
            client.finish()
            actor.result()


@pytest.mark.parametrize("reuse", [False, True], ids=["fresh arrays", "one array"])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
@pytest.mark.parametrize("mode", MODES)
def test_the_step_from_3_to_0_is_never_served(mode, ending, reuse, serve):
    client = serve(max_lag=0, gamma=0.5, lam=0)
    batch = one_batch(client, mode, 90, ending=ending, reuse=reuse)
    obs = batch["obs"][:, 0]
    next_obs = batch["next_obs"][:, 0]
    assert obs.long().bincount().tolist() == [30, 30, 30]
    assert next_obs.equal(obs + 1)
    assert batch["reward"].equal(next_obs)
    assert batch[ending].equal(obs == 2)
    # The policy's state is 100 + obs if it was reset in time, so V is 100 + 11 * obs.
    assert batch["value"].equal(100 + 11 * obs)
    assert batch["next_value"].equal(100 + 11 * next_obs)
    last = {"terminated": 3, "truncated": 3 + 133 / 2}[ending]
    assert batch.info.returns[obs == 2].unique().tolist() == [last]
    assert client.status()["mean_return"] == 6


@pytest.mark.parametrize("mode", MODES)
def test_each_step_says_which_episode_it_is_of(mode, serve):
    batch = one_batch(serve(max_lag=0), mode, 90)
    ids = batch["episode_id"]
    obs = batch["obs"][:, 0]
    assert batch["episode_start"].equal(obs == 0)
    assert [sorted(obs[ids == id].tolist()) for id in ids.unique()] == [[0, 1, 2]] * 30
    assert len({*batch["seed"].tolist()}) == (30 if mode in (None, "Disabled") else 3)
    assert (batch["seed"].dtype, batch["config_hash"].dtype) == (torch.uint32, torch.uint64)
    assert len({*batch["config_hash"].tolist()}) == 1


@pytest.mark.parametrize("mode", MODES)
def test_sequences_start_from_the_state_that_the_actor_had(mode, serve):
    batch = one_batch(serve(max_lag=0), mode, 60, length=5)
    obs = batch["obs"][..., 0]
    assert batch.info.state["seen"][:, 0].equal(100 + obs[0])
    assert batch.info.first.equal((obs == 0) & batch.info.mask)


@pytest.mark.parametrize("mode", MODES)
def test_rewards_are_scaled_by_the_published_statistics_and_returns_stay_raw(mode, serve):
    client = serve(max_lag=0)
    moments = {"count": 1.0, "mean": 50.0, "variance": 4.0}
    weights = {f"return_moments.{name}": torch.tensor(value) for name, value in moments.items()}
    policy = {"normalize_reward": True, "reward_gamma": 0.5}
    batch = one_batch(client, mode, 45, weights=weights, policy=policy)
    step = batch["obs"][:, 0].long()
    assert batch["raw_reward"].tolist() == (step + 1).tolist()
    torch.testing.assert_close(batch["reward"], (step + 1) / 2)
    assert batch["discounted_return"].equal(torch.tensor([1, 2.5, 4.25])[step])
    assert client.status()["mean_return"] == 6
