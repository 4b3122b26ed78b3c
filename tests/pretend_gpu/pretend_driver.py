"""Stands in for the calls of `cuda.bindings.driver` that share memory between processes.

An allocation is a file in memory, so it really passes as a descriptor, outlives its maker, and
shows in /proc/PID/maps as "memfd:pretend-card". A call that `machine.failing_calls` names fails.
"""

import ctypes
import enum
import mmap
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from pretend_cuda import machine
from pretend_memory import put_on

PAGE = 2 << 20
CUresult = enum.Enum("CUresult", ["CUDA_SUCCESS", "CUDA_ERROR_INVALID_VALUE"])
ENUMS = {
    "CUmemAllocationHandleType": "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
    "CUmemAllocationType": "CU_MEM_ALLOCATION_TYPE_PINNED",
    "CUmemLocationType": "CU_MEM_LOCATION_TYPE_DEVICE",
    "CUmemAccess_flags": "CU_MEM_ACCESS_FLAGS_PROT_READWRITE",
}

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FIXED = 0x10
_cards = {}  # The card of each address that may be read and written.


def cuMemCreate(size, properties, flags):
    assert 0 < size <= machine.free_bytes
    assert size % PAGE == 0
    handle = _libc.memfd_create(b"pretend-card", 0)
    os.ftruncate(handle, size)
    return handle


def cuMemExportToShareableHandle(handle, kind, flags):
    return os.dup(handle)


def cuMemImportFromShareableHandle(descriptor, kind):
    assert "pretend-card" in Path(f"/proc/self/fd/{descriptor}").readlink().name
    return os.dup(descriptor)


def cuMemRelease(handle):
    os.close(handle)


def cuMemAddressReserve(size, alignment, address, flags):
    assert size % PAGE == 0
    return _libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)


def cuMemMap(address, size, offset, handle, flags):
    assert size == os.fstat(handle).st_size
    access = mmap.PROT_READ | mmap.PROT_WRITE
    _libc.mmap(address, size, access, mmap.MAP_SHARED | _MAP_FIXED, handle, offset)


def cuMemSetAccess(address, size, descriptions, count):
    _cards[address] = descriptions[0].location.id


def cuMemUnmap(address, size):
    _cards.pop(address, None)
    _libc.mmap(address, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)


def cuMemAddressFree(address, size):
    _libc.munmap(address, size)


def tensor_of(owner):
    """Wraps an object that has `__cuda_array_interface__`, and keeps it alive, as torch does."""
    layout = owner.__cuda_array_interface__
    address = layout["data"][0]
    memory = (ctypes.c_uint8 * layout["shape"][0]).from_address(address)
    memory.owner = owner
    tensor = put_on(_cards[address], torch.frombuffer(memory, dtype=torch.uint8))
    tensor.untyped_storage().is_shared_on_card = True
    return tensor


def _as_a_binding(function):
    """The real ones return a status and then any result, and do not raise."""

    def call(*arguments):
        try:
            assert function.__name__ not in machine.failing_calls
            return CUresult.CUDA_SUCCESS, function(*arguments)
        except (AssertionError, OSError):
            return CUresult.CUDA_ERROR_INVALID_VALUE, None

    return call


def install():
    driver = SimpleNamespace(
        CUresult=CUresult,
        CUmemAllocationProp=lambda: SimpleNamespace(location=SimpleNamespace()),
        CUmemAccessDesc=lambda: SimpleNamespace(location=SimpleNamespace()),
        **{name: enum.Enum(name, [member]) for name, member in ENUMS.items()},
        **{name: _as_a_binding(f) for name, f in globals().items() if name.startswith("cuMem")},
    )
    sys.modules["cuda.bindings"] = bindings = ModuleType("cuda.bindings")
    bindings.driver = driver
