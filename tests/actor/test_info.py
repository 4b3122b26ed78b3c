"""Entries of an environment's info, recorded as fields."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from millpond import ConfigError
from millpond_actor.adapters.gymnasium_env import GymnasiumLane
from millpond_actor.adapters.gymnasium_vector import GymnasiumVector
from millpond_actor.environments import open_vector
from millpond_actor.recording.rollout import Rollout
from millpond_actor.settings import EnvSettings
from millpond_actor.stepping.driver import Driver
from millpond_actor.vectors.base import Identity
from millpond_actor.vectors.info import InfoPicker
from millpond_actor.vectors.lane_pool import LanePool
from millpond_actor.vectors.lane_vector import LaneVector
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import ActorCriticSettings


class Telling(gymnasium.Env):
    """Its info says which step of the episode this is, and a reset's info says -1."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {"count": -1}

    def step(self, action):
        self.count += 1
        info = {"count": self.count, "feet": {"down": [self.count, 0]}, "word": "x", "value": 1}
        info["drifting"] = np.int64(1) if self.count == 1 else 0.5
        if self.count == 2:
            info["ticks"] = 7
        info["raw_reward"] = 2**62 + self.count
        if self.length == 2:
            info["seldom"] = 1
        return np.full(1, self.count, np.float32), 0, self.count == self.length, False, info


def collect(vector, length):
    with closing(vector):
        policy = make_policy(ActorCriticSettings(), vector.spaces)
        return Rollout(Driver(vector, policy, torch.device("cpu"))).collect(length)[0]


def telling(mode, *names):
    if mode is None:
        lengths = iter([2, 3])
        pool = LanePool(
            lambda: GymnasiumLane(Telling(next(lengths)), InfoPicker(names).keys),
            2,
            Identity("Telling", runner="sequential"),
        )
        return LaneVector(pool, InfoPicker(names), {})
    envs = SyncVectorEnv([lambda: Telling(2), lambda: Telling(3)], autoreset_mode=mode)
    return GymnasiumVector(envs, Identity("Telling"), InfoPicker(names))


@pytest.mark.parametrize("mode", [*AutoresetMode, None])
def test_each_step_has_its_own_info_and_never_a_resets(mode):
    columns = collect(telling(mode, "count", "feet.down"), 14)
    real = ~columns.get("skip", np.zeros((14, 2), bool))
    reached = columns["next_obs"][real][:, 0].tolist()
    assert (
        columns["count"][real].tolist() == columns["feet"]["down"][real][:, 0].tolist() == reached
    )
    assert columns["ticks"][real].tolist() == [7 if count == 2 else 1 for count in reached]
    assert columns["raw_reward"][real].tolist() == [2**62 + int(count) for count in reached]


def test_envpools_info_is_recorded_across_its_resets():
    env = EnvSettings(id="CartPole-v1", backend="envpool", lanes=1, record_info=["elapsed_step"])
    columns = collect(open_vector(env), 100)
    steps = columns["elapsed_step"][:, 0]
    ended = columns["terminated"][:, 0]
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
        ("drifting", "was int64 on its first step, and is now 0.5.* give it as float64"),
    ],
)
@pytest.mark.parametrize("mode", [AutoresetMode.DISABLED, None])
def test_an_entry_that_cannot_be_recorded_as_it_is_is_named(name, reason, mode):
    with pytest.raises(ConfigError, match=reason):
        collect(telling(mode, name), 4)
