"""DQN's policy: it is epsilon-greedy on action values, with an epsilon that differs by lane."""

from typing import Any

import gymnasium
import torch
from torch import Tensor

from millpond_core.data.batch import Batch, real_steps
from millpond_core.data.tree import Tree
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.base import Evaluation
from millpond_core.policies.builtin.encoded_policy import EncodedPolicy
from millpond_core.policies.networks.cores import Core
from millpond_core.policies.networks.heads import FORBIDDEN
from millpond_core.policies.networks.mlp import mlp
from millpond_core.policies.networks.value_bins import expected_value
from millpond_core.policies.settings import QNetworkSettings
from millpond_core.tensors.convert import filled_steps


class QNetwork(EncodedPolicy):
    """A dueling network (Wang et al. 2016), exploring as Ape-X does (Horgan et al. 2018)."""

    static = True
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
        width = self.encoder.width
        self.core = None
        if settings.core:
            self.core = Core(settings.core, width, settings.core_size)
            width += self.core.width
        self._bins = settings.value_bins or 1
        self.tower = mlp(width, (int(action_space.n) + 1) * self._bins, settings, gain=0.01)
        # Each actor has a seed of its own, so actors with one lane get different epsilons.
        self._lone_position = float(torch.rand(()))

    def initial_state(self, lanes: int) -> Tree:
        return self.core.initial_state(lanes) if self.core else {}

    def q_values(self, obs: Tree) -> Tensor:
        """Returns the value of each action, [N, actions], if the network has no core.

        A forbidden action has the lowest value of all, unless every action is forbidden.
        """
        if self.core:
            raise MillpondError("this network's values depend on its state: call step or unroll")
        return self._values(self.encoder(obs), obs)

    def q_logits(self, obs: Tree) -> Tensor:
        """Returns the distributions that `q_values` are the means of, as [N, actions, bins]."""
        return self._outputs(self.encoder(obs))

    def step(self, obs: Tree, state: Tree) -> tuple[Tensor, Tree]:
        """Returns the action values of one step of each lane, [N, actions], and the next state."""
        if self.core is None:
            return self.q_values(obs), state
        features = self.encoder(obs)
        memory, state = self.core.step(features, state)
        return self._values(torch.cat([features, memory], dim=1), obs), state

    def unroll(self, obs: Tree, real: Tensor, state: Tree) -> tuple[Tensor, Tree]:
        """Runs a network that has a core over sequences, each of one episode.

        Args:
            obs: The observations, [T, N, ...].
            real: [T, N], false on the padding at the end of a sequence.
            state: The state from before each sequence, [N, ...].

        Returns:
            The action values as [T, N, actions], with zeros for padding, and the last state.
        """
        values, _, state = self.unroll_with_outputs(obs, real, state)
        return values, state

    def unroll_with_outputs(
        self, obs: Tree, real: Tensor, state: Tree
    ) -> tuple[Tensor, Tensor, Tree]:
        """Does what `unroll` does, and returns [T, N, actions, bins or 1] between its results."""
        assert self.core
        obs = filled_steps(obs, real)
        features = self.encoder(obs)
        sequences = features.unflatten(0, real.shape).where(real[..., None], 0)
        memory, state = self.core.run(sequences, state)
        outputs = self._outputs(torch.cat([features, memory.flatten(0, 1)], dim=1))
        values = self._values_of(outputs, obs).unflatten(0, real.shape).where(real[..., None], 0)
        return values, outputs.unflatten(0, real.shape), state

    @torch.no_grad()
    def make_indifferent(self) -> None:
        """Gives all actions the same value, so that `act` chooses at random until it is trained."""
        for each in self.tower[-1].parameters():
            each.zero_()

    def evaluate(self, batch: Batch) -> Evaluation:
        """Takes the action values as logits, so that imitation makes the given action the best."""
        if self.core is None:
            values, action = self.q_values(batch["obs"]), batch["action"]
        else:
            real = real_steps(batch)
            obs, action = (filled_steps(batch[name], real) for name in ("obs", "action"))
            features = self.encoder(obs)
            sequences = features.unflatten(0, real.shape)
            memory = self.core.unroll(sequences, batch.info.state, batch.info.first)
            values = self._values(torch.cat([features, memory.flatten(0, 1)], dim=1), obs)
        log_p = values.log_softmax(1)
        log_prob = log_p.gather(1, action.long()[:, None] - self._start)
        shape = batch.info.mask.shape
        return Evaluation(log_prob.view(shape), -(log_p.exp() * log_p).sum(1).view(shape))

    def epsilons(self, lanes: int, device: torch.device | None = None) -> Tensor:
        """Returns the exploration rate of each lane, [lanes].

        They fall from `epsilon` in the first lane to `epsilon ** (1 + epsilon_spread)` in the last.
        An actor with one lane takes a random position between those.
        """
        first = 0 if lanes > 1 else self._lone_position
        positions = torch.linspace(first, 1, lanes, device=device)
        rates: Tensor = self.settings.epsilon ** (1 + self.settings.epsilon_spread * positions)
        return rates

    def act(
        self, obs: Tree, state: Tree, *, deterministic: bool = False
    ) -> tuple[Tensor, dict[str, Tree], Tree]:
        values, state = self.step(obs, state)
        if deterministic:
            return values.argmax(1) + self._start, {}, state
        lanes, device = len(values), values.device
        explores = torch.rand(lanes, device=device) < self.epsilons(lanes, device)
        # It draws among all the allowed actions, or else among those that share the best value.
        is_worse = values < values.amax(1, keepdim=True)
        left_out = torch.where(explores[:, None], values == FORBIDDEN, is_worse)
        choice = torch.rand(values.shape, device=device).masked_fill(left_out, -1).argmax(1)
        return choice + self._start, {}, state

    def _values(self, features: Tensor, obs: Tree) -> Tensor:
        return self._values_of(self._outputs(features), obs)

    def _outputs(self, features: Tensor) -> Tensor:
        """Returns each action's value as [N, actions, 1], or its logits as [N, actions, bins]."""
        output: Tensor = self.tower(features).unflatten(1, (-1, self._bins))
        advantages = output[:, 1:]
        return output[:, :1] + advantages - advantages.mean(1, keepdim=True)

    def _values_of(self, outputs: Tensor, obs: Tree) -> Tensor:
        values = expected_value(outputs) if self._bins > 1 else outputs.squeeze(2)
        if (allowed := self.allowed(obs)) is None:
            return values
        return values.masked_fill(~allowed & allowed.any(1, keepdim=True), FORBIDDEN)
