import math

import pytest
import torch
from torch import tensor

from millpond import MillpondError
from millpond_learner.maths import losses

SHARE = losses.loss_weights(tensor([True, True, True, True, False]))


def test_the_surrogate_clips_only_the_gains():
    log_ratio = tensor([1.5, 0.5, 1.5, 0.5, 9.0]).log().requires_grad_()
    loss = losses.clipped_surrogate(log_ratio, tensor([2.0, 2, -1, -1, 50]), SHARE, clip=0.2)
    assert loss.item() == pytest.approx(-(2.4 + 1 - 1.5 - 0.8) / 4)
    loss.backward()
    assert log_ratio.grad.tolist() == pytest.approx([0, -0.25, 0.375, 0, 0])


def test_value_losses():
    value, old, returns = tensor([1.0, 1, -1, 0.1, 9]), torch.zeros(5), tensor([2.0, 0, 1, 0.1, 0])
    assert losses.value_loss(value, returns, SHARE).item() == pytest.approx((1 + 1 + 4) / 4)
    clipped = losses.clipped_value_loss(value, old, returns, SHARE, clip=0.5)
    assert clipped.item() == pytest.approx((2.25 + 1 + 4) / 4)


def test_policy_gradient_and_kl():
    log_p = tensor([-1.0, -2, 0, 0, -9])
    assert losses.policy_gradient(log_p, tensor([4.0, -1, 1, 1, 1]), SHARE).item() == 0.5
    expected = (math.exp(-1) + math.exp(-2) + 1) / 4
    assert losses.approximate_kl(log_p, SHARE).item() == pytest.approx(expected)


def test_scaling_ignores_masked_steps():
    assert losses.standardized(tensor([1.0, 1, 5, 5, 99]), SHARE > 0).tolist() == [-1, -1, 1, 1, 0]
    scaled = losses.standardized(tensor([4.0, 0, 0, 0, 99]), SHARE > 0, center=False)
    assert scaled.tolist() == [2, 0, 0, 0, 0]
    assert losses.mean(tensor([3.0]), losses.loss_weights(tensor([False]))) == 0


def test_a_value_with_an_extra_axis_is_refused_and_not_broadcast():
    with pytest.raises(MillpondError, match="one number a step"):
        losses.value_loss(torch.zeros(5, 1), torch.zeros(5), SHARE)
