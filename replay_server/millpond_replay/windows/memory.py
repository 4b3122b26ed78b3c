"""How many bytes a table may take of its device."""

import os
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

claims: WeakKeyDictionary[object, int] = WeakKeyDictionary()
"""By table, of the host's memory. It is taken only as a table fills, so it cannot be measured."""


def room(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limit = min(limit, int(Path(path).read_text()))
    return limit - sum(claims.values())
