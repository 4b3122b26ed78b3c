"""The private functions of torch that we call, against the public way of doing the same."""

import copy

import pytest
import torch

from millpond_learner import fused


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    return lambda: [torch.randn(3, 4), torch.randn(5), torch.randn(())]


def test_copying_moving_and_measuring_many_tensors(tensors):
    targets, sources = tensors(), tensors()
    expected = [0.75 * a + 0.25 * b for a, b in zip(targets, sources, strict=True)]
    fused.lerp_all(targets, sources, 0.25)
    torch.testing.assert_close(targets, expected)
    fused.copy_all(targets, sources)
    torch.testing.assert_close(targets, sources, rtol=0, atol=0)
    norm = torch.cat([each.flatten() for each in sources]).norm()
    torch.testing.assert_close(fused.total_norm(sources), norm)


@pytest.mark.parametrize("may_skip", [False, True])
def test_both_steps_of_adam_are_those_of_torchs_class(tensors, may_skip):
    ours = tensors()
    theirs = copy.deepcopy(ours)
    reference = torch.optim.Adam(theirs, lr=0.1, eps=1e-5)
    moments = [fused.Moments(0 * each, 0 * each, torch.zeros(())) for each in ours]
    for _ in range(3):
        gradients = tensors()
        for parameter, gradient in zip(theirs, gradients, strict=True):
            parameter.grad = gradient.clone()
        reference.step()
        if may_skip:
            fused.adam_step_unless(torch.ones(()), ours, tensors(), moments, 0.1, divisor=None)
            fused.adam_step_unless(torch.zeros(()), ours, gradients, moments, 0.1, divisor=None)
        else:
            fused.adam_step(ours, gradients, moments, 0.1)
    torch.testing.assert_close(ours, theirs)
