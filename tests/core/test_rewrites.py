"""The quicker forms of some operations, against torch's own."""

import pytest
import torch

from millpond_core.execution import rewrites
from millpond_core.tensors.activations import tanh_by_sigmoid


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-7), (torch.bfloat16, 4e-3)])
def test_tanh_and_its_gradient(dtype, error):
    x = torch.cat([torch.linspace(-9, 9, 1001), torch.tensor([-torch.inf, 1e38])]).to(dtype)
    ours, theirs = tanh_by_sigmoid(x.requires_grad_()), x.double().tanh()
    assert ours.dtype == dtype
    torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=error)
    gradients = [torch.autograd.grad(each.sum(), x)[0] for each in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=0, atol=2 * error)


@pytest.mark.parametrize(
    ("operation", "shapes", "is_rewritten"),
    [
        ("mm", [(512, 64), (64, 64)], True),
        ("mm", [(64, 512), (512, 4)], True),
        ("mm", [(64, 64), (64, 64)], False),
        ("addmm", [(64,), (512, 64), (64, 64)], True),
        ("addmm", [(8, 64), (8, 64), (64, 64)], True),
    ],
)
def test_products(operation, shapes, is_rewritten):
    torch.manual_seed(0)
    plain = getattr(torch.ops.aten, operation).default
    tensors = [torch.randn(shape[::-1]).t() for shape in shapes]
    found = rewrites.for_a_cpu()[plain](*tensors)
    assert (found is not NotImplemented) == is_rewritten
    if is_rewritten:
        torch.testing.assert_close(found, plain(*tensors), rtol=1e-4, atol=1e-4)
