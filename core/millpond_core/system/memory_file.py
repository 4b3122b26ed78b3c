"""Files that live in memory and have no name, for processes to share.

The call comes from libc, and its constants from Linux's headers, because conda-forge's Pythons and
some of uv's are built without `os.memfd_create` and without the seals of `fcntl`.
"""

import ctypes
import errno
import os

_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL = 1
_F_SEAL_SHRINK = 2
_F_SEAL_GROW = 4


def create(label: str) -> int:
    """Returns the descriptor of a new, empty file. `label` is what /proc shows for it.

    Raises:
        OSError: This system has no such files, or cannot make another.
    """
    memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if memfd_create is None:
        raise OSError(errno.ENOSYS, "this system's libc has no memfd_create")
    descriptor: int = memfd_create(label.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def fix_size(descriptor: int, size: int) -> None:
    """Gives such a file a size that no process can change afterwards."""
    import fcntl  # Windows lacks it, and the light client imports this module.

    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
