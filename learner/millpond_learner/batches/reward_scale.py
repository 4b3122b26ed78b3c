"""Puts the rewards of replayed steps on one scale, whenever they were stored."""

import torch
from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.data.chunk import UNSCALED_REWARD
from millpond_core.policies.networks.normalize import LIMIT, RunningMoments
from millpond_learner import ranks


class RewardScale:
    """Divides rewards by the root mean square of the discounted return, as it is known now.

    An actor scales a reward by the statistics that it has at the time, and clips it. A table that
    keeps steps would then hold many scales at once, which changes the best policy. The standard
    deviation is not used here, because it falls to zero once a policy always earns the same.
    """

    def __init__(self, return_moments: RunningMoments) -> None:
        self._moments = return_moments
        self._largest_reward: Tensor = torch.zeros_like(return_moments.mean)

    def apply(self, batch: Batch) -> Batch:
        """Returns the batch with its `reward` scaled anew. Nothing is clipped."""
        if UNSCALED_REWARD not in batch:
            return batch
        reward = batch[UNSCALED_REWARD]
        self._largest_reward = ranks.largest(self._largest_reward.maximum(reward.abs().max()))
        size = (self._moments.variance + self._moments.mean.square()).sqrt()
        # The first of a few rare rewards would otherwise be divided by almost nothing.
        size = size.maximum(self._largest_reward / LIMIT).clamp(min=1e-30)
        return Batch({**batch, "reward": reward / size}, batch.info)
