"""Simulators that take and give tensors, in each form that Millpond knows.

A lane's observation counts its episode's steps. It pays 1 a step, and is truncated after three.
"""

from types import SimpleNamespace

import numpy as np
import torch
from gymnasium import spaces

import millpond


class Counting:
    """Isaac Lab's form. Like the real ones, it reuses its tensors and its extras."""

    single_action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, lanes, device="cpu", final_obs=False, terminates=False):
        self.num_envs = lanes
        self.device = device
        self.gives_final_obs = final_obs
        self.terminates = terminates
        self.count = torch.zeros(lanes, 1, device=device)
        self.extras = {}
        self.actions = []

    def observe(self):
        return {"policy": self.count, "critic": 10 * self.count}

    def reset(self, seed=None):
        self.count.zero_()
        return self.observe(), self.extras

    def advance(self, action):
        assert action.device == self.count.device
        self.actions.append(action)
        self.count += 1
        ended = self.count[:, 0] == 3
        self.extras["log"] = {"Reward/alive": self.count.mean(), "level": 2}
        self.extras["height"] = self.count[:, 0]
        return torch.ones(self.num_envs, device=self.device), ended & self.terminates, ended

    def step(self, action):
        reward, terminated, ended = self.advance(action)
        if self.gives_final_obs:
            self.extras["final_obs"] = {name: each.clone() for name, each in self.observe().items()}
        self.count *= ~ended[:, None]
        return self.observe(), reward, terminated, ended, self.extras


class ResetByHand(Counting):
    """mjlab's form with auto_reset off, and with a space that is not Gymnasium's."""

    cfg = SimpleNamespace(auto_reset=False)
    single_action_space = SimpleNamespace(shape=(2,), low=-1, high=1)

    def reset(self, seed=None, env_ids=slice(None)):
        self.count[env_ids] = 0
        self.extras["log"] = {"Episode/score": 3}
        return self.observe(), self.extras

    def step(self, action):
        outcome = self.advance(action)
        return self.observe(), *outcome, self.extras


class VecEnv:
    """rsl_rl's form, which has no spaces and no reset."""

    num_actions = 2

    def __init__(self, lanes, time_outs=True, **keywords):
        self.inner = Counting(lanes, **keywords)
        self.num_envs = lanes
        self.gives_time_outs = time_outs

    def get_observations(self):
        from tensordict import TensorDict  # The other worlds run on machines that lack it.

        return TensorDict(self.inner.observe(), batch_size=[self.num_envs])

    def step(self, action):
        _, reward, _, ended, extras = self.inner.step(action)
        if self.gives_time_outs:
            extras["time_outs"] = torch.ones_like(ended)  # Some simulators never clear these.
        return self.get_observations(), reward, ended.long(), extras


for form in (Counting, ResetByHand, VecEnv):
    millpond.register_env(form.__name__, vector=True)(form)
