"""A model of what actions do to a state. It is saved and loaded as a policy is, but cannot act."""

from typing import Any

import gymnasium
import torch
from torch import Tensor, nn

from millpond_core.batch import Batch
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy
from millpond_core.policies.encoders import Encoder
from millpond_core.policies.networks import tower
from millpond_core.policies.normalize import RunningMoments
from millpond_core.policies.settings import DynamicsSettings, NetworkSettings
from millpond_core.selector import select
from millpond_core.spaces import Branching


class Dynamics(Policy):
    Settings = DynamicsSettings
    settings: DynamicsSettings

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: DynamicsSettings,
    ) -> None:
        if isinstance(action_space, Branching):
            raise ConfigError("the world model cannot take branching actions")
        super().__init__(observation_space, action_space, settings)
        size = settings.state_size
        self.states, self.changes = RunningMoments((size,)), RunningMoments((size,))
        self.actions = Encoder(action_space, NetworkSettings(encoder="mlp", normalize_obs=True))
        outputs = size + settings.contact_count
        shape = NetworkSettings(hidden=settings.hidden, activation="relu")
        self.tower: nn.Module = tower(size + self.actions.width, outputs, shape, gain=0.01)

    def rollout(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """From [N, state_size] and [N, steps, ...]: the state after each step, and the logits of
        its contacts. They are [N, steps, state_size] and [N, steps, contact_count].
        """
        encoded = self.actions(self._as_taken(actions).flatten(0, 1)).unflatten(
            0, actions.shape[:2]
        )
        state, size, scale = state.float(), self.settings.state_size, self.changes.variance.sqrt()
        states, contacts = [], []
        for action in encoded.unbind(1):
            output = self.tower(torch.cat([self.states.standardize(state), action], 1))
            state = state + self.changes.mean + scale * output[:, :size]
            states.append(state)
            contacts.append(output[:, size:])
        return torch.stack(states, 1), torch.stack(contacts, 1)

    def observe(self, batch: Batch) -> None:
        state = select(batch, self.settings.state, leading=1).double()
        self.states.update(state)
        self.changes.update(select(batch, f"next_{self.settings.state}", leading=1) - state)
        self.actions.observe(self._as_taken(batch["action"]))

    def _as_taken(self, actions: Tensor) -> Tensor:
        """In the space's bounds. Actions are recorded as drawn, and padding is zeros."""
        space: Any = self.action_space
        if isinstance(space, gymnasium.spaces.Box):
            low, high = space.low, space.high
        else:
            low, high = (
                space.start,
                space.start + getattr(space, "nvec", getattr(space, "n", 0)) - 1,
            )
        return actions.clamp(*(torch.as_tensor(bound).to(actions) for bound in (low, high)))
