"""Numbers that are not finite, where they are never used and in a sensor."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from in_process import LocalRun, Scripted, registered
from millpond import ChunkError, PathTable, WindowTable
from millpond.cli import env_report
from millpond_core.policies.base import make_policy
from millpond_core.policies.networks.normalize import RunningMoments
from millpond_core.policies.spaces.supported import Spaces
from millpond_learner.algorithms.world_model import WorldModel, dynamics_settings
from millpond_learner.settings import WorldModelSettings
from support import chunk, lane

OBS = spaces.Box(-np.inf, np.inf, (2,))
PUSH = spaces.Box(-1, 1, (1,))
TWO = spaces.Discrete(2)


def random_obs(env):
    return env.np_random.normal(size=2).astype(np.float32)


def ending_with(final, action, mode=None, truncates=False):
    def step(env, _):
        obs, ends = random_obs(env), env.steps == 3
        obs = np.float32([final, 0]) if ends else obs
        return obs, float(env.steps), ends and not truncates, ends and truncates, {}

    def make():
        return Scripted(OBS, action, random_obs, step)

    if mode is None:
        return registered(make)
    return registered(lambda lanes: SyncVectorEnv([make] * lanes, autoreset_mode=mode), vector=True)


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize("algorithm", ["ppo", "impala", "reinforce", "dqn", "sac"])
def test_a_terminated_episodes_final_observation_changes_no_weight(algorithm, mode, caplog):
    weights = []
    for final in (0.0, np.nan, -np.inf):
        name = ending_with(final, TWO if algorithm == "dqn" else PUSH, mode)
        keys = {"learners__main__gradient_steps": 2} if algorithm in ("dqn", "sac") else {}
        run = LocalRun(name, algorithm, policy__normalize_obs=True, **keys)
        run.train(2)
        weights.append(run.policy.state_dict())
    torch.testing.assert_close(weights[1:], weights[:1] * 2, rtol=0, atol=0)
    assert not caplog.messages


def test_check_env_accepts_it_too_but_not_at_a_truncation():
    assert env_report.try_env(ending_with(np.nan, TWO), {"env.lanes": 4}, 9)["problems"] == []
    truncating = ending_with(np.nan, TWO, truncates=True)
    (problem,) = env_report.try_env(truncating, {"env.lanes": 4}, 9)["problems"]
    with pytest.raises(ChunkError) as raised:
        LocalRun(truncating).collect()
    assert problem == str(raised.value)


def test_a_table_takes_a_value_that_no_advantage_depends_on():
    table = PathTable("paths", gamma=0.5, lam=1, device="cpu")
    ends = {"terminated": lane(0, 1, 0), "truncated": lane(0, 0, 1), "censored": lane(0, 0, 1)}
    numbers = {"reward": lane(1, 2, np.inf), "value": lane(0, 0, np.nan)}
    table.write(chunk(3, next_value=lane(0, np.nan, np.nan), **ends, **numbers))
    assert table.sample(3).info.advantage.tolist() == [2, 2, 0]
    with pytest.raises(ChunkError, match='"next_value" at step 0 of lane 0 is nan'):
        table.write(chunk(3, next_value=lane(np.nan, 0, 0), **ends))


def test_a_world_model_trains_on_the_entries_that_are_finite():
    table = WindowTable("windows", 100, window=2, device="cpu")
    obs = np.float32([[[0, np.inf]], [[1, 1]], [[2, 2]]])
    next_obs = np.float32([[[1, 1]], [[2, 2]], [[3, np.nan]]])
    fields = {"obs": obs, "next_obs": next_obs, "action": lane(0, 1, 0)}
    table.write(chunk(3, terminated=lane(0, 0, 1), **fields))
    batch, settings = table.sample(16), WorldModelSettings(hidden=[4])
    model = make_policy(dynamics_settings(settings, batch), Spaces(OBS, TWO))
    before = model.tower[-1].bias.clone()
    metrics = WorldModel(model, settings).step(batch)
    assert metrics["priority"].isfinite().all()
    assert metrics["state_loss"].isfinite()
    assert (model.tower[-1].bias != before).all()


def test_each_entry_of_a_normaliser_has_the_moments_of_its_own_finite_samples():
    rng = np.random.default_rng(0)
    samples = rng.normal([1000, 5, -3], 2, (60, 3))
    samples[:20, 1] = np.inf
    samples[rng.random(60) < 0.3, 2] = np.nan
    moments = RunningMoments((3,))
    for part in np.split(samples, 3):
        moments.update(torch.tensor(part))
    finite = np.ma.masked_invalid(samples)
    np.testing.assert_allclose(moments.mean, finite.mean(0), rtol=1e-6)
    np.testing.assert_allclose(moments.variance, finite.var(0), rtol=1e-4)
    assert moments.standardize(torch.tensor([np.inf, np.nan, -np.inf])).tolist() == [10, 0, -10]


@pytest.mark.parametrize("action", [TWO, PUSH], ids=str)
@pytest.mark.parametrize("blank", [np.inf, np.nan])
def test_a_blank_sensor_is_trained_on_with_a_normaliser_and_refused_without(blank, action, caplog):
    def obs(env):
        return {"x": np.float32([1000, blank if env.np_random.random() < 0.2 else 1])}

    def step(env, _):
        return obs(env), 0.0, False, False, {}

    name = registered(lambda: Scripted(spaces.Dict(x=OBS), action, obs, step))
    run = LocalRun(name, policy__normalize_obs=True)
    run.train(2)
    assert run.policy.encoder.parts[0].moments.mean.tolist() == [1000, 1]
    assert [each[:49] for each in caplog.messages] == [
        'observation "x" holds a number that is not finite'
    ]
    with pytest.raises(ChunkError, match=r'observation "x" .* set policy.normalize_obs = true'):
        LocalRun(name, policy__activation="relu").collect()
