"""GPU memory that processes share through a file descriptor. Only a real GPU can run these calls.

The memory outlives the process that made it, and is freed with its last mapping or descriptor.
Every size is a multiple of the driver's page, which is 2 MiB.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import finalize

import torch
from cuda.bindings import driver
from torch import Tensor

_AS_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def create(device: torch.device, size: int) -> int:
    """Allocates memory, and returns its descriptor. Raises `RuntimeError` if that fails."""
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _AS_DESCRIPTOR
    _locate(properties.location, device)
    with _context_of(device), _released(_call("cuMemCreate", size, properties, 0)) as handle:
        return int(_call("cuMemExportToShareableHandle", handle, _AS_DESCRIPTOR, 0))


def mapped(device: torch.device, descriptor: int, size: int) -> Tensor:
    """Returns the memory as uint8, or raises `RuntimeError`. The descriptor may then be closed.

    It is unmapped with its last view, so wait for all work on it before letting go of that.
    """
    access = driver.CUmemAccessDesc()
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _locate(access.location, device)
    with _context_of(device), ExitStack() as undo:
        address = _call("cuMemAddressReserve", size, 0, 0, 0)
        undo.callback(driver.cuMemAddressFree, address, size)
        imported = _call("cuMemImportFromShareableHandle", descriptor, _AS_DESCRIPTOR)
        with _released(imported):
            _call("cuMemMap", address, size, 0, imported, 0)
        undo.callback(driver.cuMemUnmap, address, size)
        _call("cuMemSetAccess", address, size, [access], 1)
        mapping = _Mapping(int(address), size)
        finalize(mapping, undo.pop_all().close).atexit = False
        memory = torch.as_tensor(mapping, device=device)
    if memory.data_ptr() != int(address):
        raise RuntimeError(f"torch copied the shared memory, which is not on {device}")
    return memory


class _Mapping:
    """Torch keeps this for as long as any view of the memory lives."""

    def __init__(self, address: int, size: int) -> None:
        layout = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
        self.__cuda_array_interface__ = layout


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} gave {status!r}")
    return results[0] if results else None


def _locate(location: Any, device: torch.device) -> None:
    location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = device.index


@contextmanager
def _context_of(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device):
        torch.zeros(1, device=device)  # This gives a new thread the context that the driver needs.
        yield


@contextmanager
def _released(handle: Any) -> Iterator[Any]:
    try:
        yield handle
    finally:
        driver.cuMemRelease(handle)
