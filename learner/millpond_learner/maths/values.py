"""The loss of values that are numbers or logits over bins, and the rewards' scale for bins."""

import torch
from torch import Tensor, nn

from millpond_core.data.batch import Batch
from millpond_core.policies.networks.value_bins import REACH, cross_entropy, expected_value
from millpond_learner import ranks

_ROOM_TO_IMPROVE = 3.0  # The newest policy earns more than those that have filled the table.


def values_and_losses(outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values, and their losses: the squared error, or with bins the cross-entropy.

    The last axis of `outputs` holds one value, or its logits.
    """
    if outputs.shape[-1] > 1:
        return expected_value(outputs), cross_entropy(outputs, target)
    values = outputs.squeeze(-1)
    # Huber's loss would tend to the median target, and so play down rare bad outcomes.
    return values, (values - target).square()


class ScaleForBins(nn.Module):
    """What rewards are divided by, so that their values fit a network's `value_bins`.

    The bins reach to the largest of 3 mean(max(r, 0)) / (1 - gamma), mean(|r|) / (1 - gamma) and
    2 max(|r|). Any further would blur the differences between actions. The scale never shrinks.
    When it grows, the networks learn their values anew from the next targets. It needs only the
    rewards, so it serves datasets too.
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
        rewards = batch["reward"].where(mask, 0).nan_to_num(0, 0, 0)
        sums = torch.stack([rewards.clamp(min=0).sum(), rewards.abs().sum(), mask.sum()])
        gains, sizes, count = ranks.summed(sums)
        per_step = (_ROOM_TO_IMPROVE * gains).maximum(sizes) / count.clamp(min=1)
        reach = (per_step * self._horizon).maximum(2 * rewards.abs().max())
        self.size.copy_(ranks.largest(self.size.maximum(reach / REACH)))

    def forward(self, batch: Batch) -> Batch:
        """Returns the batch with its rewards scaled."""
        # Only an update's first batch widens the scale, so a later one may have a larger reward.
        reward = (batch["reward"] / self.size).clamp(-REACH, REACH)
        return Batch({**batch, "reward": reward}, batch.info)
