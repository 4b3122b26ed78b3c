"""Chooses the kind of rows that suits a device."""

from collections.abc import Callable

import torch

from millpond_core.data.tree import KeyPath
from millpond_replay.tables.rows.base import Backing
from millpond_replay.tables.rows.device import DeviceBacking
from millpond_replay.tables.rows.host import HostBacking

ON_THE_HOST = ("cpu",)
"""Tests empty this, to run the code for GPUs where there is none."""


def backing_for(device: torch.device, packed: Callable[[], dict[KeyPath, float]]) -> Backing:
    """Only the host compresses, so only there is `packed` called to choose the fields."""
    return HostBacking(device, packed()) if device.type in ON_THE_HOST else DeviceBacking(device)
