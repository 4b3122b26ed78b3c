"""Which device a table goes on, and whether it will fit there when it is full."""

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from millpond_core.errors import ConfigError
from millpond_core.tensors.convert import resolve_device

log = logging.getLogger("millpond")

HOST = torch.device("cpu")

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")

# The host's memory is taken only as a table fills, so what each table will need is noted here.
_host_budgets: WeakKeyDictionary[object, int] = WeakKeyDictionary()


class Need(NamedTuple):
    """The bytes that a full table takes on one device."""

    ring: int
    archives: int

    @property
    def total(self) -> int:
        return self.ring + self.archives


def device_for(table: str, setting: str) -> torch.device:
    """Returns the device that a table's setting names. "auto" is a GPU only if that works."""
    try:
        device = resolve_device(setting)
        torch.zeros(1, device=device)
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        if setting != "auto":
            raise ConfigError(
                f'table "{table}" cannot use {setting} ({cause}): set its device to "cpu"'
            ) from None
        log.warning('table "%s" is on the host, since the GPU is unusable (%s)', table, cause)
        return HOST
    return device


def device_that_fits(table: str, device: torch.device, size: int) -> torch.device:
    """Returns `device`, or the host if that is a GPU with no room for this many bytes."""
    if device == HOST or size <= (free := room(device)):
        return device
    log.warning(
        'table "%s" is on the host, since it needs %s bytes and %s has %s for it',
        table,
        f"{size:,}",
        device,
        f"{free:,}",
    )
    return HOST


def check(table: str, device: torch.device, need: Need) -> None:
    """Raises `ConfigError` if the device lacks the room."""
    if need.total > room(device):
        gc.collect()  # A table that nobody holds any more may still be counted.
    if need.total > (free := room(device)):
        cure = "lower its capacity"
        if need.archives:
            cure += (
                f", or cut the archives' {need.archives:,} by archive_capacity or archive_fields"
            )
        raise ConfigError(
            f'table "{table}" needs {need.total:,} bytes ({need.total / 2**30:,.1f} GiB), '
            f"but {device} has {free:,} for it: {cure}"
        )


def budget_host(owner: object, need: Need) -> None:
    """Counts these bytes as taken of the host's memory for as long as `owner` exists."""
    _host_budgets[owner] = need.total


def room(device: torch.device) -> int:
    """Returns the bytes that a new table may take of a device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _limit_files():
        with suppress(OSError, ValueError):  # A cgroup with no limit has no file, or "max" in it.
            limit = min(limit, int(path.read_text()))
    return limit - sum(_host_budgets.values())


def _limit_files() -> Iterator[Path]:
    """Yields the memory limit's file for this process's cgroup, and for each one above it."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            own = Path(name.lstrip("/"))
            for cgroup in (own, *own.parents):
                if not controllers:  # This is the one hierarchy of cgroup v2.
                    yield _CGROUP_ROOT / cgroup / "memory.max"
                elif "memory" in controllers.split(","):
                    yield _CGROUP_ROOT / "memory" / cgroup / "memory.limit_in_bytes"
