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

    The bins reach as far as a few times the rewards' mean positive part for ever, or their mean
    size for ever, or twice the largest. Any further would blur the differences between actions.
    The scale never shrinks. It needs only the rewards, so it serves datasets too.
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
        gains = _ROOM_TO_IMPROVE * rewards.clamp(min=0).sum()
        sums = torch.stack([gains, rewards.abs().sum(), mask.sum()])
        hoped_for, usual_size, count = ranks.summed(sums)
        for_ever = hoped_for.maximum(usual_size) / count.clamp(min=1) * self._horizon
        reach = for_ever.maximum(2 * rewards.abs().max())
        self.size.copy_(ranks.largest(self.size.maximum(reach / REACH)))

    def forward(self, batch: Batch) -> Batch:
        """Returns the batch with its rewards scaled."""
        # Only an update's first batch widens the scale, so a later one may have a larger reward.
        reward = (batch["reward"] / self.size).clamp(-REACH, REACH)
        return Batch({**batch, "reward": reward}, batch.info)
