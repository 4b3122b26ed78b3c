"""A GPU, as `wire.card_channel` uses it: memory to share, and copies that are waited for."""

import functools
import logging
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from millpond_core.tensors.transfer import bytes_of, filled_ahead

_SMALLEST_SEGMENT = 2 << 20

log = logging.getLogger("millpond")


class CudaCard:
    """Implements `wire.card_channel.Card`. Get one from `card_of`."""

    def __init__(self, device: torch.device) -> None:
        from millpond_core.tensors import cuda_memory  # It needs `cuda.bindings`.

        self.device = device
        self.name = str(torch.cuda.get_device_properties(device).uuid)
        self.create = functools.partial(cuda_memory.create, device)
        self.mapped = functools.partial(cuda_memory.mapped, device)

    def empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def write(self, target: Tensor, parts: Sequence[tuple[int, Tensor]]) -> None:
        try:
            for offset, part in parts:
                target[offset : offset + part.nbytes].copy_(bytes_of(part))
        finally:
            torch.cuda.current_stream(self.device).synchronize()

    def read(self, source: Tensor) -> Tensor:
        return filled_ahead(self.device, lambda: self.empty(len(source)).copy_(source))


@functools.cache
def card_of(device: torch.device) -> CudaCard | None:
    """Returns a device that has an index as a card, or None unless a trial shows it can share."""
    if device.type != "cuda":
        return None
    try:
        card = CudaCard(device)
        descriptor = card.create(_SMALLEST_SEGMENT)
        try:
            card.mapped(descriptor, _SMALLEST_SEGMENT)
        finally:
            os.close(descriptor)
    except Exception as error:  # The bindings differ by version, and raise errors of many types.
        log.warning("%s cannot share its memory, so steps go through the host (%s)", device, error)
        return None
    return card
