"""How large a chunk, a batch or a policy may be."""

from millpond_core.errors import MillpondError

MAX_PAYLOAD_BYTES = 2 << 30


def check_size(size: int) -> None:
    if size > MAX_PAYLOAD_BYTES:
        raise MillpondError(f"a chunk, batch or policy may have 2 GiB, but this has {size:,} bytes")
