"""An environment whose observations have the dtypes that torch supports least on a GPU."""

import gymnasium
from gymnasium import spaces

import millpond


@millpond.register_env("Unsigned")
class Unsigned(gymnasium.Env):
    """Its episodes are cut after five steps, so that final observations are used too."""

    observation_space = spaces.Dict(
        {dtype: spaces.Box(0, 1000, (3,), dtype) for dtype in ("uint16", "uint32", "uint64")}
    )

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 1.0, False, self.steps == 5, {}
