"""A plugin whose environment needs every encoder and every kind of branch, and so their weights."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import millpond


@millpond.register_env("Structured")
class Structured(gymnasium.Env):
    observation_space = Dict(
        image=Box(0, 255, (8, 8, 3), np.uint8),
        bodies=Box(-1, 1, (3, 2)),
        bodies_mask=Box(1, 1, (3,), np.uint8),
        room=Discrete(4),
        speed=Box(-1, 1, (2,)),
        secret=Box(-1, 1, (2,)),
    )
    action_space = millpond.Branching({"wait": Discrete(3), "aim": Box(0, 1, (2,)), "pass": None})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        reward = float(action["kind"] == 1)
        terminated = bool(self.np_random.random() < 0.1)
        return self.observation_space.sample(), reward, terminated, False, {}
