"""Environments whose runs are exported, or have datasets mixed in."""

import gymnasium
import numpy as np
from gymnasium import spaces

import millpond

ACTIONS = {
    "box": spaces.Box(-0.5, 0.5, (2,)),
    "nested": spaces.Tuple([spaces.Box(0, 3, (2,), np.int64), spaces.MultiBinary(2)]),
    "one of": spaces.OneOf([spaces.Discrete(2), spaces.Box(-0.5, 0.5, (1,))]),
    "branching": millpond.Branching({"wait": None, "aim": spaces.Box(0, 1, (1,))}),
}


def numbers_in(action):
    if isinstance(action, dict | tuple):
        parts = [action[key] for key in sorted(action)] if isinstance(action, dict) else action
        return [number for part in parts for number in numbers_in(part)]
    return np.ravel(action).tolist()


@millpond.register_env("Echo")
class Echo(gymnasium.Env):
    """Pays the sum of the numbers in the action that it gets."""

    observation_space = spaces.Dict({"arm/angle": spaces.Discrete(4), "none": spaces.Dict()})

    def __init__(self, actions):
        self.action_space = ACTIONS[actions]

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"arm/angle": 0, "none": {}}, {}

    def step(self, action):
        self.t += 1
        return {"arm/angle": self.t, "none": {}}, sum(numbers_in(action)), self.t == 3, False, {}


@millpond.register_env("Prize")
class Prize(gymnasium.Env):
    """Pays 50 for its one step, whatever the action."""

    observation_space = spaces.Dict(room=spaces.Discrete(2), order=spaces.Text(9))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"room": 0, "order": "take it"}, {}

    def step(self, action):
        return self.reset()[0], 50, True, False, {}


@millpond.register_wrapper("Halved")
class Halved(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward / 2


@millpond.register_env("HalvedPrize")
def halved_prize():
    return Halved(Prize())


gymnasium.register("FromAFunction-v0", lambda: gymnasium.make("Pendulum-v1").unwrapped)
gymnasium.register("WithAPath-v0", "odd_worlds:Furnished", kwargs={"model": "/home/me/arm.xml"})


class Furnished(gymnasium.Env):
    observation_space = spaces.Box(-8, 8, (3,))
    action_space = spaces.Box(-2, 2, (1,))

    def __init__(self, model):
        self.model = model
