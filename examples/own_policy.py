"""Your own policy, as a plugin, with a setting of its own.

millpond train examples/own_policy.toml --plugin examples/own_policy.py --until-return 400
"""

from typing import Any

from torch import Tensor, nn
from torch.distributions import Categorical

import millpond


@millpond.register_policy("shared-trunk")
class SharedTrunk(millpond.Policy):
    """One network for both actions and values."""

    static = True  # It keeps no Python state and branches on no tensor, so it can be compiled.

    class Settings(millpond.PolicySettings):
        width: int = 64

    def __init__(self, observation_space: Any, action_space: Any, settings: Settings) -> None:
        super().__init__(observation_space, action_space, settings)
        width = settings.width
        self.network = nn.Sequential(
            nn.Linear(observation_space.shape[0], width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, action_space.n + 1),
        )

    def forward(self, obs: Tensor) -> tuple[Categorical, Tensor]:
        output = self.network(obs)
        return Categorical(logits=output[:, 1:], validate_args=False), output[:, 0]

    def act(
        self, obs: Tensor, state: Any, *, deterministic: bool = False
    ) -> tuple[Tensor, dict[str, Tensor], Any]:
        choices, value = self(obs)
        action = choices.mode if deterministic else choices.sample()
        return action, {"log_prob": choices.log_prob(action), "value": value}, state

    def evaluate(self, batch: millpond.Batch) -> millpond.Evaluation:
        choices, value = self(batch["obs"])
        return millpond.Evaluation(choices.log_prob(batch["action"]), choices.entropy(), value)
