"""Adam, with gradient clipping and a learning rate that can fall linearly to zero."""

import torch

from millpond_learner.settings import GradientSettings


class Optimizer:
    def __init__(self, module: torch.nn.Module, settings: GradientSettings) -> None:
        self._settings = settings
        self._parameters = [each for each in module.parameters() if each.requires_grad]
        self._adam = torch.optim.Adam(
            self._parameters, settings.learning_rate, eps=1e-5, fused=True
        )

    def schedule(self, progress: float) -> float:
        """Sets the learning rate for this point of the run, and returns it."""
        rate = self._settings.learning_rate
        if self._settings.decay_learning_rate:
            rate *= 1 - progress
        self._adam.param_groups[0]["lr"] = rate
        return rate

    def step(self, loss: torch.Tensor) -> None:
        self._adam.zero_grad()
        loss.backward()
        if (limit := self._settings.max_grad_norm) is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters, limit, foreach=True)
        self._adam.step()
