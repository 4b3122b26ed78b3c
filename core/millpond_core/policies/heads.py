"""Action distributions over a network's [N, width] output.

torch.distributions checks and broadcasts on every call, which costs as much as a small network.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Categoricals(nn.Module):
    """One choice, or several independent ones, each padded to the widest."""

    start: Tensor
    padding: Tensor | None

    def __init__(self, sizes: Any, start: Any) -> None:
        super().__init__()
        self._shape, sizes = np.shape(sizes), np.ravel(sizes)
        self._grid = len(sizes), int(sizes.max())
        self.width = math.prod(self._grid)
        unused = torch.tensor(np.arange(self._grid[1]) >= sizes[:, None])
        self.register_buffer("padding", unused * -1e9 if unused.any() else None, persistent=False)
        self.register_buffer("start", torch.tensor(np.ravel(start)).long(), persistent=False)

    def sample(self, output: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities."""
        log_p = self._log_p(output)
        scores = log_p if deterministic else log_p.exp() / torch.empty_like(log_p).exponential_()
        choice = scores.argmax(dim=2, keepdim=True)
        action = (choice[..., 0] + self.start).reshape(-1, *self._shape)
        return action, log_p.gather(2, choice).sum(dim=(1, 2))

    def score(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities of actions, and the entropies."""
        log_p = self._log_p(output)
        choice = (action.reshape(len(output), -1) - self.start)[..., None]
        return log_p.gather(2, choice).sum(dim=(1, 2)), -(log_p.exp() * log_p).sum(dim=(1, 2))

    def _log_p(self, output: Tensor) -> Tensor:
        logits = output.view(-1, *self._grid)
        return (logits if self.padding is None else logits + self.padding).log_softmax(dim=2)


class Gaussian(nn.Module):
    """Independent normals, with deviations that are learnt but do not depend on the observation."""

    def __init__(self, shape: tuple[int, ...], initial_log_std: float) -> None:
        super().__init__()
        self._shape, self.width = shape, math.prod(shape)
        self.log_std = nn.Parameter(torch.full((self.width,), initial_log_std))

    def sample(self, output: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        noise = torch.zeros_like(output) if deterministic else torch.randn_like(output)
        action = output + noise * self.log_std.exp()
        return action.reshape(-1, *self._shape), self._log_prob(noise)

    def score(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        noise = (action.reshape(output.shape) - output) * (-self.log_std).exp()
        entropy = self.log_std.sum() + self.width * (0.5 + _LOG_SQRT_2PI)
        return self._log_prob(noise), entropy.expand(len(output))

    def _log_prob(self, noise: Tensor) -> Tensor:
        return -0.5 * noise.square().sum(dim=1) - (self.log_std.sum() + self.width * _LOG_SQRT_2PI)


def make_head(space: spaces.Space[Any], initial_log_std: float) -> Categoricals | Gaussian:
    if isinstance(space, spaces.Discrete):
        return Categoricals(space.n, space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return Categoricals(space.nvec, space.start)
    return Gaussian(space.shape or (), initial_log_std)
