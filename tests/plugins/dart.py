"""A game of three steps, which says on its last step whether most darts hit."""

import gymnasium
from gymnasium import spaces

import millpond


@millpond.register_env("Dart")
class Dart(gymnasium.Env):
    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def __init__(self, prize=1):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.hits = 0
        self.target = int(self.np_random.integers(2))
        return self.target, {}

    def step(self, action):
        hit = action == self.target
        self.steps += 1
        self.hits += hit
        self.target = int(self.np_random.integers(2))
        info = {"success": self.hits >= 2} if self.steps == 3 else {}
        return self.target, self.prize * hit, self.steps == 3, False, info
