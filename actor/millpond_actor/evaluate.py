"""Playing whole episodes with a saved policy."""

from contextlib import closing
from typing import Any

import numpy as np
import torch

from millpond_actor.driver import Driver
from millpond_actor.environments import make_vector
from millpond_actor.settings import EnvSettings
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy
from millpond_core.spaces import Spaces

_FIRST_SEED = 2**30 + 2**29  # clear of those that actors use


@torch.inference_mode()
def evaluate(
    policy: Policy, env: EnvSettings, episodes: int, seed: int, deterministic: bool
) -> dict[str, Any]:
    """Each lane plays a fixed number of episodes; the first to end would be the short ones."""
    lanes = min(episodes, env.lanes)
    quota = (episodes + np.arange(lanes)) // lanes
    torch.manual_seed(seed)
    returns: list[float] = []
    lengths: list[int] = []
    with closing(make_vector(env, lanes, _FIRST_SEED + seed * lanes % 2**28)) as vector:
        trained_on = Spaces(policy.observation_space, policy.action_space)
        if vector.spaces.to_json() != trained_on.to_json():
            raise ConfigError(f'the policy is for {trained_on}, but "{env.id}" has {vector.spaces}')
        driver = Driver(vector, policy, torch.device("cpu"))
        total, length = np.zeros(lanes), np.zeros(lanes, int)
        while quota.any():
            step = driver.move(deterministic).step
            real = np.ones(lanes, bool) if step.skip is None else ~step.skip
            total += np.where(real, step.reward, 0)
            length += real
            ended = step.terminated | step.truncated
            counted = ended & (quota > 0)
            returns += total[counted].tolist()
            lengths += length[counted].tolist()
            quota -= counted
            total[ended], length[ended] = 0, 0
    return {
        "episodes": len(returns),
        "mean_return": float(np.mean(returns)),
        "std_return": float(np.std(returns)),
        "min_return": min(returns),
        "max_return": max(returns),
        "mean_length": float(np.mean(lengths)),
    }
