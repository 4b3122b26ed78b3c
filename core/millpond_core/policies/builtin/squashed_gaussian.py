"""SAC's policy: a normal distribution, squashed by tanh into the bounds of a Box.

The density is written by hand, for the reason that `heads` gives. A test holds it to the result of
`torch.distributions`.
"""

import math
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Evaluation
from millpond_core.policies.builtin.encoded_policy import EncodedPolicy
from millpond_core.policies.networks.mlp import mlp
from millpond_core.policies.settings import SquashedGaussianSettings
from millpond_core.policies.spaces.entries import real_bounds

LOG_STD_RANGE = (-10.0, 2.0)
_EDGE = 0.995  # Tanh never reaches a bound, so a recorded action counts as at most this near one.


class SquashedGaussian(EncodedPolicy):
    """Draws actions in [-1, 1], and stretches them to the action space (Haarnoja et al. 2018).

    Attributes:
        middle: The centre of the action space, in the shape of one action.
        half_range: The distance from there to each bound.
    """

    static = True
    Settings = SquashedGaussianSettings
    middle: Tensor
    half_range: Tensor

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: SquashedGaussianSettings,
    ) -> None:
        if not (isinstance(action_space, gymnasium.spaces.Box) and action_space.is_bounded()):
            raise ConfigError(
                f'policy "{settings.kind}" needs a bounded Box, not {action_space}, as its '
                "actions: the preset ppo takes any, and dqn takes Discrete ones"
            )
        if not (settings.allow_extreme_bounds or np.isfinite(real_bounds(action_space)).all()):
            raise ConfigError(
                f'policy "{settings.kind}" needs a bounded Box, and the bounds of {action_space} '
                "count as none: declare the range that is of use. To explore all that lies between "
                "them, set policy.allow_extreme_bounds = true"
            )
        super().__init__(observation_space, action_space, settings)
        low = torch.tensor(action_space.low).float()
        high = torch.tensor(action_space.high).float()
        self.register_buffer("middle", (high + low) / 2, persistent=False)
        self.register_buffer("half_range", (high - low) / 2, persistent=False)
        self.tower = mlp(self.encoder.width, 2 * low.numel(), settings, gain=0.01)

    def draw(self, obs: Tree, deterministic: bool = False) -> tuple[Tensor, Tensor]:
        """Returns [N, size] actions in [-1, 1], with gradients, and their log-densities, [N]."""
        mean, log_std = self._normals(obs)
        noise = torch.zeros_like(mean) if deterministic else torch.randn_like(mean)
        drawn = mean + noise * log_std.exp()
        return drawn.tanh(), _log_density(drawn, noise, log_std)

    def evaluate(self, batch: Batch) -> Evaluation:
        """The densities are of actions in [-1, 1], and the entropy is that before the tanh."""
        mean, log_std = self._normals(batch["obs"])
        unit = (batch["action"].float() - self.middle) / self.half_range.clamp(min=1e-8)
        drawn = unit.reshape(mean.shape).clamp(-_EDGE, _EDGE).atanh()
        entropy = (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(1)
        return Evaluation(_log_density(drawn, (drawn - mean) / log_std.exp(), log_std), entropy)

    @torch.no_grad()
    def reset_noise(self, log_std: float) -> None:
        """Gives every state this deviation before the tanh. Deterministic actions stay the same."""
        last, size = self.tower[-1], self.middle.numel()
        last.get_parameter("weight")[size:] = 0
        last.get_parameter("bias")[size:] = log_std

    def act(
        self, obs: Tree, state: Tree, *, deterministic: bool = False
    ) -> tuple[Tensor, dict[str, Tree], Tree]:
        unit = self.draw(obs, deterministic)[0].view(-1, *self.middle.shape)
        return self.middle + self.half_range * unit, {}, state

    def _normals(self, obs: Tree) -> tuple[Tensor, Tensor]:
        """Returns the means and the logarithms of the deviations, both [N, size]."""
        mean, log_std = self.tower(self.encoder(obs)).chunk(2, dim=1)
        return mean, log_std.clamp(*LOG_STD_RANGE)


def _log_density(drawn: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    """Returns that of `tanh(drawn)`, [N], where `drawn` lies `noise` deviations from its mean."""
    # This is log(1 - tanh(drawn) ** 2), in a form that stays finite.
    log_jacobian = 2 * (math.log(2) - drawn - softplus(-2 * drawn))
    return (-0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_jacobian).sum(1)
