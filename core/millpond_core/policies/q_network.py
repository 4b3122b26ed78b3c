"""Action values, acted on greedily but for an exploration rate that differs by lane."""

from typing import Any

import gymnasium
import torch
from torch import Tensor

from millpond_core.errors import ConfigError
from millpond_core.policies.heads import FORBIDDEN
from millpond_core.policies.networks import EncodedPolicy, tower
from millpond_core.policies.settings import QNetworkSettings
from millpond_core.tree import Tree


class QNetwork(EncodedPolicy):
    """A dueling network (Wang et al. 2016), exploring as Ape-X does (Horgan et al. 2018)."""

    Settings = QNetworkSettings
    settings: QNetworkSettings

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: QNetworkSettings,
    ) -> None:
        if not isinstance(action_space, gymnasium.spaces.Discrete):
            raise ConfigError(
                f'policy "{settings.kind}" needs Discrete actions, not {action_space}'
            )
        super().__init__(observation_space, action_space, settings)
        self._start = int(action_space.start)
        self.tower = tower(self.encoder.width, int(action_space.n) + 1, settings, gain=0.01)
        self._lone_place = float(torch.rand(()))  # each actor has a seed of its own

    def q_values(self, obs: Tree) -> Tensor:
        """Those of forbidden actions are the lowest of all, unless every action is forbidden."""
        output: Tensor = self.tower(self.encoder(obs))
        advantages = output[:, 1:]
        values = output[:, :1] + advantages - advantages.mean(1, keepdim=True)
        if (allowed := self.allowed(obs)) is None:
            return values
        return values.masked_fill(~allowed & allowed.any(1, keepdim=True), FORBIDDEN)

    def epsilons(self, lanes: int) -> Tensor:
        """From `epsilon` in the first lane down to `epsilon ** (1 + epsilon_spread)` in the last.

        An actor with one lane takes a random place between them.
        """
        places = torch.linspace(0, 1, lanes) if lanes > 1 else torch.tensor([self._lone_place])
        rates: Tensor = self.settings.epsilon ** (1 + self.settings.epsilon_spread * places)
        return rates

    def act(
        self, obs: Tree, state: Tree, *, deterministic: bool = False
    ) -> tuple[Tensor, dict[str, Tree], Tree]:
        values = self.q_values(obs)
        choice = values.argmax(1)
        if not deterministic:
            explores = (torch.rand(len(choice)) < self.epsilons(len(choice))).to(choice.device)
            any_allowed = torch.rand_like(values).masked_fill(values == FORBIDDEN, -1).argmax(1)
            choice = torch.where(explores, any_allowed, choice)
        return choice + self._start, {}, state
