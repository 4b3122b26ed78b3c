"""How much a server takes. Writers are told, so that they refuse a chunk before sending it."""

from collections.abc import Callable
from typing import NoReturn

from pydantic import Field

from millpond_core.errors import MillpondError
from millpond_core.system.settings import Settings

MAX_PAYLOAD_BYTES = 2 << 30
_UNITS = {
    "max_message_bytes": "bytes",
    "max_decoded_bytes": "bytes once decoded",
    "max_fields": "fields",
    "max_lanes": "lanes",
    "max_batch_size": "steps or windows",
    "max_streams": "streams",
}


def _fail(reason: str) -> NoReturn:
    raise MillpondError(reason)


class Limits(Settings):
    """The `max_` keys of a config's [server] section."""

    max_message_bytes: int = Field(1 << 30, ge=1, le=MAX_PAYLOAD_BYTES)
    max_decoded_bytes: int = Field(4 << 30, ge=1, lt=2**63)
    max_fields: int = Field(1024, ge=1, le=16_384)
    max_lanes: int = Field(65_536, ge=1, lt=2**32)
    max_batch_size: int = Field(1 << 22, ge=1, lt=2**32)
    max_streams: int = Field(4096, ge=1, lt=2**32)

    def check(
        self, setting: str, amount: int, noun: str, refuse: Callable[[str], NoReturn] = _fail
    ) -> None:
        """Calls `refuse` with the reason if `amount` is above the limit named `setting`.

        `noun` is what the reason calls the thing that is too large, such as "batch".
        """
        if amount > (limit := getattr(self, setting)):
            is_chunk_size = noun == "chunk" and setting.endswith("_bytes")
            cure = ": raise it, or write fewer lanes or steps at once" if is_chunk_size else ""
            refuse(
                f"this {noun} would have {amount:,} {_UNITS[setting]}, "
                f"but server.{setting} is {limit:,}{cure}"
            )


def check_size(size: int, refuse: Callable[[str], NoReturn] = _fail) -> None:
    """Refuses a payload of more bytes than any server could take."""
    if size > MAX_PAYLOAD_BYTES:
        refuse(
            f"this would have {size:,} bytes, but one chunk, batch or policy can have at most "
            "2 GiB, the ceiling of server.max_message_bytes: make it smaller"
        )
