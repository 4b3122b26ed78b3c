"""The backing for a device."""

from collections.abc import Callable

import torch

from millpond_core.tree import Path
from millpond_replay.rows.base import Backing
from millpond_replay.rows.device import DeviceBacking
from millpond_replay.rows.host import HostBacking

ON_THE_HOST = ("cpu",)
"""Tests empty this, to run the code for GPUs where there is none."""


def backing_for(device: torch.device, packed: Callable[[], dict[Path, float]]) -> Backing:
    return HostBacking(device, packed()) if device.type in ON_THE_HOST else DeviceBacking(device)
