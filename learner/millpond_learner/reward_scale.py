"""Puts the rewards of replayed steps on one scale, whenever they were stored."""

import torch
from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.data.chunk import UNSCALED_REWARD
from millpond_core.policies.normalize import LIMIT, RunningMoments
from millpond_core.policies.value_bins import REACH
from millpond_learner import ranks

_ROOM_TO_IMPROVE = 3.0  # The newest policy earns more than those that have filled the table.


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


class ScaleForBins(nn.Module):
    """What rewards are divided by, so that their values fit a network's `value_bins`.

    The bins reach as far as a few times the mean size of a reward for ever, with the largest single
    reward on top. The scale never shrinks. It needs only the rewards, so it serves datasets too.
    """

    static = True
    size: Tensor

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self._horizon = 1 / (1 - gamma)
        self.register_buffer("size", torch.tensor(1e-8))

    def widen(self, batch: Batch) -> None:
        """Makes room for the rewards of a batch, on every rank."""
        mask = batch.info.mask
        sizes = batch["reward"].abs().where(mask, 0).nan_to_num(0, 0, 0)
        mean = sizes.sum() / mask.sum().clamp(min=1)
        reach = _ROOM_TO_IMPROVE * mean * self._horizon + sizes.max()
        self.size.copy_(ranks.largest(self.size.maximum(reach / REACH)))

    def forward(self, batch: Batch) -> Batch:
        """Returns the batch with its rewards scaled."""
        # Only an update's first batch widens the scale, so a later one may have a larger reward.
        reward = (batch["reward"] / self.size).clamp(-REACH, REACH)
        return Batch({**batch, "reward": reward}, batch.info)
