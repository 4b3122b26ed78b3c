"""The private functions of torch that we call, against the public way of doing the same."""

import copy
import math

import pytest
import torch

from millpond_learner import fused
from millpond_learner.fast_cpu.flat_adam import FlatAdam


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


def test_gradients_from_those_of_the_outputs(tensors):
    inputs = [each.requires_grad_() for each in tensors()]
    output_grads = tensors()[:2]

    def outputs():
        return [inputs[0].sin() * inputs[1].sum(), inputs[1].exp()]

    expected = torch.autograd.grad(outputs(), inputs, output_grads, allow_unused=True)
    assert expected[2] is None
    torch.testing.assert_close(fused.gradients(outputs(), output_grads, inputs), expected)


def reference_step(optimizer, parameters, gradients, max_norm=math.inf):
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    torch.nn.utils.clip_grad_norm_(parameters, max_norm)
    optimizer.step()


def test_the_step_of_adam_for_any_device_is_that_of_torchs_class(tensors):
    ours = tensors()
    theirs = copy.deepcopy(ours)
    reference = torch.optim.Adam(theirs, lr=0.1, eps=1e-5)
    moments = list(map(fused.Moments.before_any_step, ours))
    for _ in range(3):
        gradients = tensors()
        reference_step(reference, theirs, gradients)
        fused.adam_step_unless(torch.ones(()), ours, tensors(), moments, 0.1, divisor=None)
        fused.adam_step_unless(torch.zeros(()), ours, gradients, moments, 0.1, divisor=None)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("max_norm", [None, 0.5, 100.0])
def test_the_flat_step_of_adam_is_that_of_torchs_class(tensors, max_norm):
    ours = tensors()
    theirs = copy.deepcopy(ours)
    reference = torch.optim.Adam(theirs, lr=0.1, eps=1e-5)
    adam = FlatAdam(ours)
    for _ in range(30):
        gradients = tensors()
        reference_step(reference, theirs, gradients, max_norm or math.inf)
        fused.copy_all(adam.gradients, gradients)
        assert not adam.step(math.nan, 0.1, max_norm)
        assert adam.step(1.0, 0.1, max_norm)
        ours[0].data = ours[0].clone()  # A user's code may give a weight other memory.
    torch.testing.assert_close(ours, theirs)
    for moments, parameter in zip(adam.moments, theirs, strict=True):
        state = reference.state[parameter]
        torch.testing.assert_close(moments, (state["exp_avg"], state["exp_avg_sq"], state["step"]))
