"""A user's own environment and policy, slow enough to be scaled and watched in mid-run."""

import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical

import millpond


@millpond.register_env("SlowChoice")
class SlowChoice(gymnasium.Env):
    """Pays 1 for naming the sign of what it shows. It pays nothing until `gate` exists."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, gate):
        self.gate = Path(gate)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.choice([-1, 1], 1).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        time.sleep(0.005)
        return self.obs, float(self.gate.exists() and action == (self.obs[0] > 0)), True, False, {}


@millpond.register_policy("one-layer")
class OneLayer(millpond.Policy):
    def __init__(self, observation_space, action_space, settings):
        super().__init__(observation_space, action_space, settings)
        self.layer = nn.Linear(1, 3)

    def forward(self, obs):
        output = self.layer(obs)
        return Categorical(logits=output[:, 1:]), output[:, 0]

    def act(self, obs, state, *, deterministic=False):
        choices, value = self(obs)
        action = choices.mode if deterministic else choices.sample()
        return action, {"log_prob": choices.log_prob(action), "value": value}, state

    def evaluate(self, batch):
        choices, value = self(batch["obs"])
        return millpond.Evaluation(choices.log_prob(batch["action"]), choices.entropy(), value)
