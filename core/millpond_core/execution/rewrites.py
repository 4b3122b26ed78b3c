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
_library.define("onednn_product(Tensor left, Tensor right) -> Tensor")
_library.impl(
    "onednn_product",
    lambda left, right: torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], ""),
    "CPU",
)
_library.impl("onednn_product", lambda left, right: left.new_empty(len(left), len(right.T)), "Meta")


def _product(left: Tensor, right: Tensor) -> Any:
    """Gives a large float32 product to oneDNN. Torch's own takes twice as long on AMD's CPUs."""
    rows, columns = len(left), right.shape[1]
    if columns <= _MOST_FEW_COLUMNS < rows:
        return (right.T @ left.T).T  # A result with short rows cannot fill the vector registers.
    is_large = left.numel() * columns >= _LEAST_MULTIPLICATIONS
    if is_large and min(*left.shape, columns) >= _LEAST_SIDE and left.dtype == torch.float32:
        return torch.ops.millpond.onednn_product(left, right)
    return NotImplemented


def _product_with_bias(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
    """Adds the bias afterwards, where that is fused with the activation and costs nothing."""
    if factors or left.dtype != torch.float32:
        return NotImplemented
    return left @ right + bias


def _stacked_product(left: Tensor, right: Tensor) -> Any:
    """Takes a few large products one by one, so that each gets the rewrite above."""
    if len(left) > _MOST_FEW_COLUMNS or left.dtype != torch.float32:
        return NotImplemented
    return torch.stack([each @ other for each, other in zip(left, right, strict=True)])


def for_a_cpu() -> dict[Any, Callable[..., Any]]:
    """Returns the rewrites by operation, as `make_fx` takes them."""
    aten = torch.ops.aten
    rewrites: dict[Any, Callable[..., Any]] = {aten.tanh.default: tanh_by_sigmoid}
    if torch.backends.mkldnn.is_available():
        rewrites |= {aten.mm.default: _product, aten.addmm.default: _product_with_bias}
        rewrites[aten.bmm.default] = _stacked_product
    return rewrites
