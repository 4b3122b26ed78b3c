"""Keeps the memory of chunks and batches in the process, so that the next ones can use it again."""

from functools import cache

_LARGEST_KEPT_BYTES = 31 << 20  # glibc keeps no block of 32 MiB or more.


@cache
def keep_large_blocks() -> None:
    """Has glibc keep freed blocks, which it would otherwise give back and fault in again.

    Those page faults cost more than sending a chunk does. glibc keeps blocks up to the size of the
    largest that has been freed, so this frees one. It touches none of that block's pages, and has
    no effect in a program that has tuned its allocator itself.
    """
    bytes(_LARGEST_KEPT_BYTES)
