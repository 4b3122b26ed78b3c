"""An environment that draws from every global generator, also as it is made."""

import random

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import millpond


def draws():
    return np.float32([random.random(), np.random.random(), torch.rand(())])


@millpond.register_env("GlobalChance")
class GlobalChance(gymnasium.Env):
    observation_space = spaces.Box(0, 2, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.offset = draws()

    def reset(self, *, seed=None, options=None):
        return self.offset + draws(), {}

    def step(self, action):
        return self.offset, float(action + self.offset.sum() + draws().sum()) / 100, True, False, {}
