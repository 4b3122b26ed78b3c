"""What the built-in policy-gradient algorithms share."""

import torch
from torch import Tensor

from millpond_core.batch import Batch
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Evaluation, Policy, has_state
from millpond_learner import losses
from millpond_learner.algorithm import Algorithm
from millpond_learner.optimizer import Optimizer
from millpond_learner.settings import GradientSettings


class GradientAlgorithm(Algorithm):
    def __init__(self, policy: Policy, settings: GradientSettings) -> None:
        super().__init__(policy, settings)
        self._recurrent = has_state(policy.initial_state(1))
        if self._recurrent and not settings.takes_memory:
            raise ConfigError(
                f"{settings.algorithm} trains on single steps, so it cannot train "
                f'policy "{policy.settings.kind}", which has recurrent state; ppo can'
            )
        self._optimizer = Optimizer(policy, settings)  # checkpoints know it by this name

    @staticmethod
    @torch.no_grad()
    def _divergences(evaluation: Evaluation, batch: Batch, share: Tensor) -> dict[str, Tensor]:
        """KL from the policy that acted, and that of each component of a branching action."""
        log_prob, *_ = evaluation
        pairs = {"kl": (log_prob, batch["log_prob"])}
        for name, part in (getattr(evaluation, "log_prob_parts", None) or {}).items():
            if "log_prob_parts" in batch:
                pairs[f"kl_{name}"] = part, batch["log_prob_parts"][name]
        return {
            name: losses.approximate_kl(losses.log_ratio(*pair, batch.info.mask), share)
            for name, pair in pairs.items()
        }
