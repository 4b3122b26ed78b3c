"""A field of many steps, in any form that a table holds it in, and the ways between those forms."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from millpond_core.arrays import Array, to_tensor
from millpond_core.compression import Packed
from millpond_core.transfer import download, upload

K = TypeVar("K")
Column: TypeAlias = Array | Packed | Tensor


def on_host(columns: Mapping[K, Column]) -> dict[K, Array | Packed]:
    tensors = {key: each for key, each in columns.items() if isinstance(each, Tensor)}
    fetched = dict(zip(tensors, download([*tensors.values()]), strict=True))
    return {key: fetched[key] if isinstance(c, Tensor) else c for key, c in columns.items()}


def as_tensors(
    columns: Mapping[K, Column], device: torch.device, ahead: bool = False
) -> dict[K, Tensor]:
    """`ahead` is as for `upload`."""
    if device.type == "cpu":
        return {key: to_tensor(_plain(each)) for key, each in on_host(columns).items()}
    arrays = {key: _plain(each) for key, each in columns.items() if not isinstance(each, Tensor)}
    sent = dict(zip(arrays, upload([*arrays.values()], device, ahead), strict=True))
    return {key: c.to(device) if isinstance(c, Tensor) else sent[key] for key, c in columns.items()}


def joined(parts: Sequence[Column]) -> Column:
    """Along the first axis. All have one form."""
    if isinstance(first := parts[0], Packed):
        blocks = [each.blocks for each in parts if isinstance(each, Packed)]
        return Packed(np.concatenate(blocks), first.field)
    if isinstance(first, Tensor):
        return torch.cat([each for each in parts if isinstance(each, Tensor)])
    return np.concatenate([each for each in parts if isinstance(each, np.ndarray)])


def _plain(column: Array | Packed) -> Array:
    return column.unpacked() if isinstance(column, Packed) else column
