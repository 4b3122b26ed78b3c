"""Environments for worker processes, which start quickly because this imports no torch."""

import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import millpond


class Walker(gymnasium.Env):
    """A random walk that its action pushes. It shows its place, its seed and the option "tag".

    The action 2 does what `fault` names. `diary` is a folder that gets a file for each event.
    """

    observation_space = spaces.Dict(
        {"place": spaces.Box(-99, 99, (2,)), "told": spaces.Box(0, 2**32, (2,), np.int64)}
    )
    action_space = spaces.Discrete(3)

    def __init__(self, fault=None, diary=None, most=None, version="1", seeding="each"):
        self.fault = fault
        self.diary = diary
        self.version = version
        self.seeding = seeding
        if most is not None and len(list(Path(diary).glob("made*"))) >= most:
            raise OSError("no more licences")
        self.note("made")
        self.level = None

    def note(self, event):
        if self.diary:
            Path(self.diary, f"{event}-{os.getpid()}-{time.monotonic_ns()}").touch()

    def reset(self, *, seed=None, options=None):
        first = seed if self.level is None else self.level
        self.level = {"each": seed, "never": 0, "once": first}[self.seeding]
        super().reset(seed=self.level)
        self.told = np.array([self.level, (options or {}).pop("tag", 0)])
        self.place = self.np_random.normal(size=2)
        return self.observe(), {}

    def step(self, action):
        obs = None
        reward = None
        info = {}
        if action == 2:
            match self.fault:
                case "raise":
                    raise RuntimeError(f"seed {self.level} fell")
                case "crash":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "shape":
                    obs = self.observe() | {"place": np.zeros(1)}
                case "nan":
                    obs = self.observe() | {"place": np.full(2, np.nan)}
                case "reward":
                    reward = np.inf
                case "ticks":
                    info = {"ticks": 0}
        elif self.fault == "raise":
            time.sleep(0.02)
        self.note("stepped")
        self.place += self.np_random.normal(size=2) + action - 1
        reward = reward or self.place[0]
        return obs or self.observe(), reward, abs(self.place[0]) > 3, False, info

    def observe(self):
        return {"place": self.place.astype(np.float32), "told": self.told}

    def clone_state(self):
        random = None if self.fault == "forgetful" else self.np_random.bit_generator.state
        return {"place": self.place, "told": self.told, "random": random}

    def restore_state(self, state):
        self.place = state["place"]  # This comes first, so a corrupt state is half applied.
        self.told = state["told"]
        if state["random"]:
            self.np_random.bit_generator.state = state["random"]

    def state_hash(self):
        return hash((*self.place, *self.told))

    def close(self):
        self.note("closed")


@millpond.register_env("Walker")
def walker(**kwargs):
    return gymnasium.wrappers.TimeLimit(Walker(**kwargs), 5)
