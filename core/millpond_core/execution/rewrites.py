"""Quicker forms of some operations, which take their place in what is compiled for a CPU.

Each returns NotImplemented to leave an operation as it is.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from millpond_core.tensors.activations import tanh_by_sigmoid

_LEAST_MULTIPLICATIONS = 1 << 21  # Below this, oneDNN's longer start outweighs its speed.
_LEAST_SIDE = 32
_MOST_FEW_COLUMNS = 8

# Inductor calls oneDNN's product only with weights that are constants, so it gets another name.
_library = torch.library.Library("millpond", "FRAGMENT")
_library.define("onednn_product(Tensor left, Tensor right, Tensor? bias) -> Tensor")
_library.impl(
    "onednn_product",
    lambda left, right, bias: torch.ops.mkldnn._linear_pointwise(
        left, right.T, bias, "none", [], ""
    ),
    "CPU",
)
_library.impl(
    "onednn_product", lambda left, right, _=None: left.new_empty(len(left), right.shape[1]), "Meta"
)


def _product_with_bias(bias: Tensor | None, left: Tensor, right: Tensor, **factors: Any) -> Any:
    """Gives a large float32 product to oneDNN. Torch's own takes twice as long on AMD's CPUs."""
    is_large = (
        left.numel() * right.shape[1] >= _LEAST_MULTIPLICATIONS
        and min(*left.shape, right.shape[1]) >= _LEAST_SIDE
    )
    is_a_layer = not factors and (bias is None or bias.shape == right.shape[1:])
    if not (is_large and is_a_layer and left.dtype == torch.float32):
        return NotImplemented
    return torch.ops.millpond.onednn_product(left, right, bias)


def _product(left: Tensor, right: Tensor) -> Any:
    if right.shape[1] <= _MOST_FEW_COLUMNS < left.shape[0]:
        return (right.T @ left.T).T  # A result with short rows cannot fill the vector registers.
    return _product_with_bias(None, left, right)


def for_a_cpu() -> dict[Any, Callable[..., Any]]:
    """Returns the rewrites by operation, as `make_fx` takes them."""
    aten = torch.ops.aten
    rewrites: dict[Any, Callable[..., Any]] = {aten.tanh.default: tanh_by_sigmoid}
    if torch.backends.mkldnn.is_available():
        rewrites |= {aten.mm.default: _product, aten.addmm.default: _product_with_bias}
    return rewrites
