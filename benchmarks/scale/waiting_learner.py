"""A plugin: a learner whose gradients take a time in proportion to its batch, mostly waiting."""

import time
from collections.abc import Iterator
from typing import Any

import torch

import millpond

BATCH_SIZE = 2048
GRADIENT_STEPS = 4


@millpond.register_algorithm("waiting")
class Waiting(millpond.Algorithm):
    class Settings(millpond.LearnerSettings):
        seconds_a_batch: float = 4.0

    settings: Settings

    def __init__(self, policy: millpond.Policy, settings: Any) -> None:
        super().__init__(policy, settings)
        self.optimizer = torch.optim.Adam(policy.parameters())

    def update(self, batches: Iterator[millpond.Batch], progress: float) -> dict[str, float]:
        batch = next(batches)
        share = len(batch.info.advantage) / BATCH_SIZE
        began = time.monotonic()
        for _ in range(GRADIENT_STEPS):
            loss = -(self.policy.evaluate(batch).log_prob * batch.info.advantage).mean()
            self.optimizer.zero_grad()
            loss.backward()
            # The rank's own arithmetic counts towards its time. The exchange comes on top.
            done_at = began + share * self.settings.seconds_a_batch / GRADIENT_STEPS
            time.sleep(max(done_at - time.monotonic(), 0))
            self.average_gradients()
            began = time.monotonic()
            self.optimizer.step()
        return {"loss": loss.item()}
