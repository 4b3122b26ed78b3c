"""Environments, policies, algorithms and scorers that show one behaviour each."""

import signal
import subprocess
import sys

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import millpond


@millpond.register_env("Counter")
class Counter(gymnasium.Env):
    """Shows 0, 1, 2, 3 and ends there. The reward is the number reached."""

    observation_space = spaces.Box(0, 3, (1,))
    action_space = spaces.Discrete(2)
    has_frozen = False

    def __init__(self, ending="truncated", reuse=False, freeze_at=None):
        self.freeze_at = freeze_at
        self.ending = ending
        self.reuse = reuse
        self.array = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        if self.count == self.freeze_at and not Counter.has_frozen:
            Counter.has_frozen = True
            signal.raise_signal(signal.SIGSTOP)
        flags = [self.count == 3 and self.ending == name for name in ("terminated", "truncated")]
        return self.observe(), self.count, *flags, {"count": self.count, "odd": self.count % 2}

    def observe(self):
        self.array[0] = self.count
        return self.array if self.reuse else self.array.copy()


@millpond.register_env("CounterVector", vector=True)
def counter_vector(lanes, mode, **kwargs):
    return SyncVectorEnv([lambda: Counter(**kwargs)] * lanes, copy=False, autoreset_mode=mode)


@millpond.register_env("NextStepCartPole", vector=True)
def next_step_cartpole(lanes):
    return gymnasium.make_vec("CartPole-v1", lanes)


@millpond.register_env("Breaks")
class Breaks(Counter):
    """Starts a helper process, as simulators do, and fails on its 40th step."""

    def __init__(self):
        super().__init__()
        self.steps = 0
        self.helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])

    def step(self, action):
        self.steps += 1
        if self.steps == 40:
            raise RuntimeError("the wheel came off")
        return super().step(action)


@millpond.register_env("Matching")
class Matching(gymnasium.Env):
    """One-step episodes that pay for each of two choices that repeats what was shown."""

    observation_space = spaces.Dict(
        {
            "shown": spaces.Dict(
                {
                    "number": spaces.Discrete(3, start=5),
                    "image": spaces.Box(0, 255, (6, 6, 1), "u1"),
                }
            ),
            "noise": spaces.Box(-1, 1, (2,)),
        }
    )
    action_space = spaces.MultiDiscrete([3, 2], start=[5, 0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = self.np_random.integers([5, 0], [8, 2])
        image = np.full((6, 6, 1), 255 * self.answer[1], np.uint8)
        noise = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        self.obs = {"shown": {"number": self.answer[0], "image": image}, "noise": noise}
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.obs, float((action == self.answer).sum()), True, False, {}


@millpond.register_policy("tally")
class Tally(millpond.Policy):
    """Its state counts the episode's steps from 100, and V is 10 * observation + state."""

    def initial_state(self, lanes):
        return {"seen": torch.full((lanes, 1), 100.0)}

    def act(self, obs, state, *, deterministic=False):
        value = 10 * obs[:, 0] + state["seen"][:, 0]
        return (
            torch.zeros(len(obs), dtype=torch.int64),
            {"value": value},
            {"seen": state["seen"] + 1},
        )


@millpond.register_algorithm("onlooker")
class Onlooker(millpond.Algorithm):
    class Settings(millpond.LearnerSettings):
        factor: float = 1.0

    def update(self, batches, progress):
        return {"scaled_reward": self.settings.factor * next(batches)["reward"].mean()}


@millpond.register_scorer("last-steps")
class LastSteps(millpond.Scorer):
    class Settings(millpond.ScorerSettings):
        above: float = 0.0

    marks = ("late",)

    def score(self, windows):
        return windows["count"][:, 0], {"late": windows["count"][:, 0] > self.settings.above}


@millpond.register_algorithm("referee")
class Referee(millpond.Algorithm):
    def update(self, batches, progress):
        batch = next(batches)
        barred = batch["obs"]["action_mask"] == 0
        return {
            "masked": barred.sum(),
            "forbidden": barred.gather(1, batch["action"][:, None]).sum(),
        }
