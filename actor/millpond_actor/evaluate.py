"""Playing whole episodes with a saved policy."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from millpond_actor.driver import Driver
from millpond_actor.environments import open_vector
from millpond_actor.settings import EnvSettings
from millpond_actor.vectors.base import Vector
from millpond_actor.video import check_target, save_video
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy
from millpond_core.proto import replay_pb2 as pb
from millpond_core.spaces import Spaces

log = logging.getLogger("millpond")
_FIRST_SEED = 2**30 + 2**29  # clear of those that actors use


@torch.inference_mode()
def evaluate(
    policy: Policy,
    env: EnvSettings,
    episodes: int,
    seed: int,
    deterministic: bool,
    trained_in: pb.Environment | None = None,
) -> dict[str, Any]:
    """Each lane plays a fixed number of episodes; the first to end would be the short ones."""
    lanes = min(episodes, env.lanes)
    quota = (episodes + np.arange(lanes)) // lanes
    torch.manual_seed(seed)
    returns: list[float] = []
    lengths: list[int] = []
    with open_vector(env.model_copy(update={"lanes": lanes})) as vector:
        driver = _driver(vector, policy, seed)
        if trained_in:
            for part in ("version", "config_hash"):
                if (now := getattr(vector.identity, part)) != (then := getattr(trained_in, part)):
                    log.warning("the environment's %s was %r, and is now %r", part, then, now)
        total, length = np.zeros(lanes), np.zeros(lanes, int)
        while quota.any():
            step = driver.move(deterministic).step
            real = np.ones(lanes, bool) if step.skip is None else ~step.skip
            total += np.where(real, step.info.get("raw_reward", step.reward), 0)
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


@torch.inference_mode()
def film(policy: Policy, env: EnvSettings, seed: int, deterministic: bool, path: Path) -> None:
    """Saves one episode, with a frame from before each action."""
    check_target(path)
    torch.manual_seed(seed)
    frames, ticks, ended = [], [], False
    with open_vector(env.model_copy(update={"lanes": 1}), to_render=True) as vector:
        driver = _driver(vector, policy, seed)
        while not ended:
            frames.append(vector.render())
            step = driver.move(deterministic).step
            ticks.append(int(step.info["ticks"][0]) if "ticks" in step.info else 1)
            ended = step.terminated[0] or step.truncated[0]
    save_video(path, frames, ticks)


def _driver(vector: Vector, policy: Policy, seed: int) -> Driver:
    trained_on = Spaces(policy.observation_space, policy.action_space)
    if vector.spaces.to_json() != trained_on.to_json():
        name = vector.identity.id
        raise ConfigError(f'the policy is for {trained_on}, but "{name}" has {vector.spaces}')
    # Spread out, so that neighbouring seeds share no episodes.
    first = int(np.random.SeedSequence(seed).generate_state(1)[0]) % 2**28
    return Driver(vector, policy, torch.device("cpu"), _FIRST_SEED + first)
