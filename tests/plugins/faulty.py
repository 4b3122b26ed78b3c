"""An environment that fails, and an algorithm that spoils its weights."""

import ctypes
import os
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import millpond


@millpond.register_env("Faulty")
class Faulty(gymnasium.Env):
    """Shows its process and its count of steps. It takes a fault from `folder` at step 50."""

    observation_space = spaces.Box(0, 2**24, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, folder):
        self.folder = Path(folder)
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        fault = None
        if self.steps == 50 and (file := min(self.folder.iterdir(), default=None)):
            file.unlink()
            fault = file.suffix
        if fault == ".raise":
            raise RuntimeError("the wheel came off")
        if fault == ".segfault":
            ctypes.string_at(0)
        while fault == ".hang":
            ctypes.PyDLL(None).sleep(1000)  # It sleeps in C, with the GIL held.
        return self.observe(), np.nan if fault == ".nan" else 1.0, False, False, {}

    def observe(self):
        return np.array([os.getpid(), self.steps], np.float32)


@millpond.register_algorithm("spoiler")
class Spoiler(millpond.Algorithm):
    """Adds 1 to every weight, but NaN in the updates that are listed."""

    class Settings(millpond.LearnerSettings):
        spoils: tuple[int, ...] = ()

    updates = 0

    @torch.no_grad()
    def update(self, batches, progress):
        next(batches)
        self.updates += 1
        for parameter in self.policy.parameters():
            parameter += np.nan if self.updates in self.settings.spoils else 1
        return {}
