"""Indexes tensors of the unsigned dtypes that torch lacks kernels for."""

from collections.abc import Callable

import torch
from torch import Tensor

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def rearranged(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Calls a function that only picks or moves the entries of tensors, which have one dtype.

    Torch has few kernels for unsigned integers wider than a byte, above all on a GPU, where it
    cannot even index them. So those go through the function as signed ones with the same bits.
    """
    dtype = tensors[0].dtype
    if dtype not in _SIGNED:
        return function(*tensors)
    return function(*(each.view(_SIGNED[dtype]) for each in tensors)).view(dtype)
