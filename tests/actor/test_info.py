from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from millpond import ConfigError
from millpond_actor.driver import Driver
from millpond_actor.environments import make_vector
from millpond_actor.rollout import Rollout
from millpond_actor.settings import EnvSettings
from millpond_actor.vectors.gymnasium_vector import GymnasiumVector
from millpond_actor.vectors.info import InfoPicker
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import ActorCriticSettings


class Telling(gymnasium.Env):
    """Its info says which step of the episode this is, and a reset's info says -1."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {"count": -1}

    def step(self, action):
        self.count += 1
        info = {"count": self.count, "feet": {"down": [self.count, 0]}, "word": "x", "value": 1}
        info["drifting"] = 1 if self.count == 1 else 0.5
        if self.length == 2:
            info["seldom"] = 1
        return np.full(1, self.count, np.float32), 0, self.count == self.length, False, info


def collect(vector, length):
    with closing(vector):
        policy = make_policy(ActorCriticSettings(), vector.spaces)
        return Rollout(Driver(vector, policy, torch.device("cpu"))).collect(length)[0]


def telling(mode, *names):
    envs = SyncVectorEnv([lambda: Telling(2), lambda: Telling(3)], autoreset_mode=mode)
    return GymnasiumVector(envs, 0, InfoPicker(names))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_step_has_its_own_info_and_never_a_resets(mode):
    columns = collect(telling(mode, "count", "feet.down"), 14)
    real = ~columns.get("skip", np.zeros((14, 2), bool))
    reached = columns["next_obs"][real][:, 0].tolist()
    assert (
        columns["count"][real].tolist() == columns["feet"]["down"][real][:, 0].tolist() == reached
    )


def test_envpools_info_is_recorded_across_its_resets():
    env = EnvSettings(id="CartPole-v1", backend="envpool", record_info=["elapsed_step"])
    columns = collect(make_vector(env, 1, 0), 100)
    steps, ended = columns["elapsed_step"][:, 0], columns["terminated"][:, 0]
    assert ended.any()
    assert steps[1:].tolist() == np.where(ended, 1, steps + 1)[:-1].tolist()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("cont", 'did you mean "count"'),
        ("seldom", "info of lane 1 lacks it"),
        ("word", "not a number"),
        ("feet", "not a number"),
        ("value", "another field's name"),
        ("drifting", "was int64.* is now float64"),
    ],
)
def test_an_entry_that_cannot_be_recorded_as_it_is_is_named(name, reason):
    with pytest.raises(ConfigError, match=reason):
        collect(telling(AutoresetMode.DISABLED, name), 4)
