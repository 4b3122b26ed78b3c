"""Each kind of vector against a single environment, and what surrounds them."""

import sys
from contextlib import closing

import gymnasium
import numpy as np
import pytest

from millpond import ConfigError, make_vector
from millpond_actor.adapters.gymnasium_vector import GymnasiumVector
from millpond_actor.environments import check_exists
from millpond_actor.evaluate import Contestant
from millpond_actor.settings import ActorSettings, Assignment, EnvSettings
from millpond_actor.vectors.actions import action_checker
from millpond_actor.vectors.base import Identity, copied
from millpond_actor.vectors.info import InfoPicker
from millpond_actor.vectors.seeds import first_training_seed
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import PolicySettings
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.plugins import load_plugins
from support import PLUGIN

load_plugins([PLUGIN])

CARTPOLES = {
    "native": lambda: make_vector("CartPole-v1", 8),
    "threads": lambda: make_vector("CartPole-v1", 8, runner="threads", workers=3),
    "native next-step": lambda: GymnasiumVector(
        gymnasium.make_vec("CartPole-v1", 8), Identity("CartPole-v1"), InfoPicker(())
    ),
    "envpool": lambda: make_vector("CartPole-v1", 8, backend="envpool", workers=2),
}


@pytest.mark.parametrize("name", CARTPOLES)
def test_every_cartpole_step_is_one_that_a_single_cartpole_would_take(name):
    rng = np.random.default_rng(0)
    single = gymnasium.make("CartPole-v1").unwrapped
    ends = 0
    with closing(CARTPOLES[name]()) as vector:
        obs = copied(vector.reset(0))
        fresh = np.ones(8, bool)
        for _ in range(100):
            actions = rng.integers(0, 2, 8)
            step = vector.step(actions)
            assert (step.skip is None) == (name != "native next-step")
            for b in range(8) if step.skip is None else np.flatnonzero(~step.skip):
                single.reset()
                single.state = obs[b].astype(float)
                expected, reward, terminated, *_ = single.step(actions[b])
                np.testing.assert_allclose(step.next_obs[b], expected, atol=1e-5)
                assert (step.reward[b], step.terminated[b]) == (reward, terminated)
                assert not fresh[b] or abs(obs[b]).max() <= 0.05
                fresh[b] = terminated
                ends += terminated
            obs = copied(step.obs)
    assert ends > 20


def test_the_cartpole_vector_restarts_its_time_limit():
    vector = make_vector("CartPole-v1", 2, kwargs={"max_episode_steps": 3})
    vector.reset(0)
    assert [vector.step(np.zeros(2, int)).truncated[0] for _ in range(6)] == [0, 0, 1, 0, 0, 1]


def test_envpool_dict_observations_end_and_restart_by_lane():
    with make_vector("Snake-v1", 4, backend="envpool") as vector:
        counts = vector.reset(0)["step_count"].copy()
        ends = 0
        for actions in np.random.default_rng(0).integers(0, 4, (100, 4)):
            step = vector.step(actions)
            ended = step.terminated | step.truncated
            assert step.next_obs["step_count"].tolist() == (counts + 1).tolist()
            counts = np.where(ended, 0, counts + 1)
            ends += ended.sum()
            assert step.obs["step_count"].tolist() == counts.tolist()
    assert ends > 4


def test_box_actions_are_clipped_for_the_environment_and_not_in_the_record():
    drawn = np.array([[-3.0, 0.6]])
    check_floats = action_checker(gymnasium.spaces.Box(-1, 1, (2,), np.float64), lanes=1)
    check_integers = action_checker(gymnasium.spaces.Box(-1, 1, (2,), np.int8), lanes=1)
    assert check_floats(drawn).tolist() == [[-1, 0.6]]
    assert check_integers(drawn).tolist() == [[-1, 1]]
    assert drawn.tolist() == [[-3.0, 0.6]]


def test_runs_with_neighbouring_seeds_share_no_lanes():
    seeds = [first_training_seed(run) + lane for run in range(20) for lane in range(256)]
    assert len(set(seeds)) == len(seeds)
    assert max(seeds) < 2**31


def test_an_id_from_the_network_cannot_name_a_module():
    with pytest.raises(ConfigError, match="may not name a module"):
        Assignment.from_json(b'{"format": 4, "env": {"id": "this:Env-v0"}}')
    assert "this" not in sys.modules


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(ConfigError, match="pip install"):
        check_exists(EnvSettings(id="Hopper-v4", backend="envpool"))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_evaluation_plays_exactly_the_episodes_asked_for(mode):
    env = EnvSettings(id="CounterVector", lanes=3, kwargs={"mode": mode})
    spaces = Spaces(gymnasium.spaces.Box(0, 3, (1,)), gymnasium.spaces.Discrete(2))
    policy = make_policy(PolicySettings(kind="tally"), spaces)
    result = Contestant(policy, env, ActorSettings(), seed=0, deterministic=True).evaluate(7)
    assert (result["episodes"], result["mean_return"], result["mean_length"]) == (7, 6, 3)
