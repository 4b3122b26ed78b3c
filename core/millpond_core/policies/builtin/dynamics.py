"""A model of what actions do to a state. It is saved and loaded as a policy is, but cannot act."""

from typing import Any

import gymnasium
import torch
from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.errors import ConfigError
from millpond_core.policies.base import PaddingAwarePolicy
from millpond_core.policies.networks.encoders import Encoder
from millpond_core.policies.networks.mlp import mlp
from millpond_core.policies.networks.normalize import RunningMoments
from millpond_core.policies.settings import DynamicsSettings, NetworkSettings
from millpond_core.policies.spaces.entries import bounds, parts
from millpond_core.tensors.selector import select


class Dynamics(PaddingAwarePolicy):
    """Predicts how an action changes a state, and which contacts follow.

    The world-model learner trains it, and `millpond.load_policy` loads it.

    Attributes:
        states: The moments that standardise the state which the MLP reads.
        changes: The moments of a state's change in one step, which scale the MLP's output.
        actions: The encoder of actions.
    """

    static = True
    Settings = DynamicsSettings
    settings: DynamicsSettings
    low: Tensor
    high: Tensor

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        settings: DynamicsSettings,
    ) -> None:
        if parts(action_space) is not None:
            raise ConfigError("the world model cannot take branching actions, or other nested ones")
        super().__init__(observation_space, action_space, settings)
        size = settings.state_size
        self.states = RunningMoments((size,))
        self.changes = RunningMoments((size,))
        self.actions = Encoder(action_space, NetworkSettings(encoder="mlp", normalize_obs=True))
        for name, bound in zip(("low", "high"), bounds(action_space), strict=True):
            self.register_buffer(name, torch.tensor(bound), persistent=False)
        outputs = size + settings.contact_count
        network = NetworkSettings(hidden=settings.hidden, activation="relu")
        self.tower: nn.Module = mlp(size + self.actions.width, outputs, network, gain=0.01)

    def rollout(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Predicts several steps, each from the state that was predicted before it.

        Args:
            state: The states to start from, [N, state_size].
            actions: The actions to take, [N, steps, ...]. They are clipped to the action space.

        Returns:
            The state after each step, [N, steps, state_size], and the logits of its contacts,
            [N, steps, contact_count].
        """
        encoded = self.actions(self._clipped(actions).flatten(0, 1))
        encoded = encoded.unflatten(0, actions.shape[:2])
        size = self.settings.state_size
        scale = self.changes.variance.sqrt()
        state = state.float()
        states = []
        contacts = []
        for action in encoded.unbind(1):
            output = self.tower(torch.cat([self.states.standardize(state), action], 1))
            state = state + self.changes.mean + scale * output[:, :size]
            states.append(state)
            contacts.append(output[:, size:])
        return torch.stack(states, 1), torch.stack(contacts, 1)

    def observe(self, batch: Batch, real: Tensor | None = None) -> None:
        state = select(batch, self.settings.state, leading=1).double()
        self.states.update(state, real)
        reached = select(batch, f"next_{self.settings.state}", leading=1)
        self.changes.update(reached - state, real)
        self.actions.observe(self._clipped(batch["action"]), real)

    def _clipped(self, actions: Tensor) -> Tensor:
        """Returns actions within the space. They are recorded unclipped, and padding is zeros."""
        return actions.clamp(self.low.to(actions), self.high.to(actions))
