"""The loss of a network's values, whether it gives them as numbers or as logits over bins."""

from torch import Tensor

from millpond_core.policies.value_bins import cross_entropy, expected_value


def values_and_losses(outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values, and their losses: the squared error, or with bins the cross-entropy.

    The last axis of `outputs` holds one value, or its logits.
    """
    if outputs.shape[-1] > 1:
        return expected_value(outputs), cross_entropy(outputs, target)
    values = outputs.squeeze(-1)
    # Huber's loss would tend to the median target, and so play down rare bad outcomes.
    return values, (values - target).square()
