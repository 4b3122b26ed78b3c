"""A normal distribution, squashed by tanh into a Box's bounds."""

import math
from typing import Any

import gymnasium
import torch
from torch import Tensor
from torch.nn.functional import softplus

from millpond_core.errors import ConfigError
from millpond_core.policies.networks import EncodedPolicy, tower
from millpond_core.policies.settings import SquashedGaussianSettings
from millpond_core.tree import Tree

_LOG_STD = (-10.0, 2.0)


class SquashedGaussian(EncodedPolicy):
    Settings = SquashedGaussianSettings
    middle: Tensor
    reach: Tensor

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: SquashedGaussianSettings,
    ) -> None:
        if not (isinstance(action_space, gymnasium.spaces.Box) and action_space.is_bounded()):
            raise ConfigError(f'policy "{settings.kind}" needs a bounded Box, not {action_space}')
        super().__init__(observation_space, action_space, settings)
        low, high = (torch.tensor(each).float() for each in (action_space.low, action_space.high))
        self.register_buffer("middle", (high + low) / 2, persistent=False)
        self.register_buffer("reach", (high - low) / 2, persistent=False)
        self.tower = tower(self.encoder.width, 2 * low.numel(), settings, gain=0.01)

    def draw(self, obs: Tree, deterministic: bool = False) -> tuple[Tensor, Tensor]:
        """Flat actions in [-1, 1], through which gradients pass, and their log-densities."""
        mean, log_std = self.tower(self.encoder(obs)).chunk(2, dim=1)
        log_std = log_std.clamp(*_LOG_STD)
        noise = torch.zeros_like(mean) if deterministic else torch.randn_like(mean)
        drawn = mean + noise * log_std.exp()
        log_slope = 2 * (math.log(2) - drawn - softplus(-2 * drawn))  # log(1 - tanh^2), stably
        log_density = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_slope
        return drawn.tanh(), log_density.sum(1)

    def to_unit(self, action: Tensor) -> Tensor:
        """Recorded actions, as `draw` gives them."""
        return (
            ((action - self.middle) / self.reach.clamp(min=1e-8)).reshape(len(action), -1).float()
        )

    def act(
        self, obs: Tree, state: Tree, *, deterministic: bool = False
    ) -> tuple[Tensor, dict[str, Tree], Tree]:
        unit = self.draw(obs, deterministic)[0].view(-1, *self.middle.shape)
        return self.middle + self.reach * unit, {}, state
