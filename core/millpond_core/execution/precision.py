"""What the key `precision` does."""

from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from millpond_core.execution.settings import Precision

_HOLDERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def set_precision(precision: Precision, modules: Iterable[nn.Module]) -> None:
    """Allows or forbids TF32 in this process, and for "bfloat16" puts networks under autocast.

    A network is one of torch's own modules, such as a `Sequential` or a `Linear`, that has weights
    and is not inside another. Its results are float32, so distributions and losses are too.
    """
    torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
    torch.backends.cudnn.allow_tf32 = precision != "float32"
    if precision == "bfloat16":
        for module in modules:
            for network in _networks(module):
                network.forward = MethodType(_forward_in_bfloat16, network)


def _networks(module: nn.Module) -> Iterator[nn.Module]:
    is_of_torch = type(module).__module__.startswith("torch.") and not isinstance(module, _HOLDERS)
    if not is_of_torch or "forward" in vars(module):
        for child in module.children():
            yield from _networks(child)
    # A recurrent layer stays in float32, since its rounding errors would add up over an episode.
    elif any(True for _ in module.parameters()) and not isinstance(module, nn.RNNBase):
        yield module


def _forward_in_bfloat16(network: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    device = next(network.parameters()).device
    # The cache of cast weights would be stale after an optimiser's step.
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        result = type(network).forward(network, *arguments, **keywords)
    return tree_map_only(Tensor, _widened, result)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
