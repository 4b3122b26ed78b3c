"""The environments of some of the runs in tests/cases. They must never change."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import millpond


class Showing(gymnasium.Env):
    """Shows random observations for five steps, and pays 3 for each."""

    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        return self.observation_space.sample(), 3.0, self.steps == 5, False, {"step": self.steps}


@millpond.register_env("Thermostat")
def thermostat():
    """Version 1 reads both images otherwise than version 2, and does not scale the action."""
    observation = {
        "stack": spaces.Box(0, 255, (2, 3, 3, 3), np.uint8),
        "planes": spaces.Box(0, 1, (3, 3, 5), np.uint8),
        "sensors": spaces.Box(0, np.float32([[1, 9], [1, 9]])),
    }
    return Showing(spaces.Dict(observation), spaces.Box(-15, 30, (2,)))


@millpond.register_env("Clipped")
def clipped():
    """Version 1 records fewer fields of it, and "step" as an integer."""
    env = Showing(spaces.MultiDiscrete([3, 3], dtype=np.int32), spaces.Discrete(2))
    return gymnasium.wrappers.ClipReward(env, -1, 1)


def _box(size):
    return Showing(spaces.Box(0, 1, (size,)), spaces.Discrete(2))


gymnasium.register(
    "TwoFaced-v0",
    entry_point=lambda: _box(2),
    vector_entry_point=lambda num_envs: SyncVectorEnv([lambda: _box(3)] * num_envs),
)
