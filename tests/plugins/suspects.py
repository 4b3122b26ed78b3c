"""An environment, a policy and an algorithm that can fail, and stop where STOPS says."""

import os
import time

import gymnasium
import numpy as np
import torch

import millpond

_visited = set()


def is_first_visit(place):
    is_first = place in os.environ.get("STOPS", "") and place not in _visited
    _visited.add(place)
    return is_first


@millpond.register_env("Suspect")
class Suspect(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, fails=False, sleeps=0):
        self.fails, self.sleeps = fails, sleeps

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if is_first_visit("step"):
            breakpoint()
        if self.fails:
            return {}["missing"]  # the environment's fault
        time.sleep(self.sleeps)
        return np.zeros(1, np.float32), float(action), True, False, {}


@millpond.register_policy("suspect")
class SuspectPolicy(millpond.Policy):
    static = True

    def __init__(self, observation_space, action_space, settings):
        super().__init__(observation_space, action_space, settings)
        self.layer = torch.nn.Linear(1, 3)

    def act(self, obs, state, deterministic=False):
        if is_first_visit("act"):
            breakpoint()
        out = self.layer(obs)
        choices = torch.distributions.Categorical(logits=out[:, :2])
        action = choices.sample()
        return action, {"log_prob": choices.log_prob(action), "value": out[:, 2]}, state

    def evaluate(self, batch):
        out = self.layer(batch["obs"])
        choices = torch.distributions.Categorical(logits=out[:, :2])
        return millpond.Evaluation(choices.log_prob(batch["action"]), choices.entropy(), out[:, 2])


@millpond.register_algorithm("suspect")
class SuspectPPO(millpond.PPO):
    static = True

    class Settings(millpond.PPO.Settings):
        fails: bool = False

    def loss(self, batch):
        if is_first_visit("loss"):
            breakpoint()
        if self.settings.fails:
            layer = torch.nn.Linear(7, 1)
            for _ in range(8):  # The traceback gets far longer than the usual end of a log.
                layer = torch.nn.Sequential(layer)
            layer(batch["obs"])  # the loss's fault
        return super().loss(batch)
