"""A simulator and an algorithm that stall while a file in the working folder says so."""

import os
import signal
import time
from pathlib import Path

import torch
from gymnasium.envs.classic_control import CartPoleEnv

import millpond


@millpond.register_env("Slow")
class Slow(CartPoleEnv):
    def step(self, action):
        time.sleep(0.002)
        while Path("pause").exists():
            time.sleep(0.05)
        return super().step(action)


@millpond.register_algorithm("stalling")
class Stalling(millpond.Algorithm):
    def __init__(self, policy, settings):
        super().__init__(policy, settings)
        self.optimizer = torch.optim.Adam(policy.parameters())
        self.rank = os.environ["RANK"]
        Path(f"rank {self.rank}").write_text(f"{os.getpid()} {os.getppid()}")

    def update(self, batches, progress):
        batch = next(batches)
        loss = -(self.policy.evaluate(batch).log_prob * batch.info.advantage).mean()
        self.optimizer.zero_grad()
        loss.backward()
        # The other rank is then left waiting inside a collective.
        if self.is_told_to("freeze"):
            os.kill(os.getpid(), signal.SIGSTOP)
        if self.is_told_to("hang"):
            time.sleep(300)
        self.average_gradients()
        self.optimizer.step()
        return {"loss": loss.item()}

    def is_told_to(self, fault):
        order = Path(f"{fault} {self.rank}")
        is_told = order.exists()
        order.unlink(missing_ok=True)
        return is_told
