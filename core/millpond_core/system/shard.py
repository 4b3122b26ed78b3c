"""One server's place among several that share a run."""

import re
from typing import NamedTuple, Self

from millpond_core.errors import ConfigError

MOST_SHARDS = 64

SHARD_BIT = 57
"""A window's key has the number of its shard in the six bits from this one up."""


class Shard(NamedTuple):
    """Is shard `number` of `total`, counting from 0. A server that stands alone is 0 of 1."""

    number: int = 0
    total: int = 1

    @classmethod
    def parse(cls, text: str | None) -> Self:
        """Reads I/N."""
        if text is None:
            return cls()
        found = re.fullmatch(r"(\d+)/(\d+)", str(text))
        if not (found and int(found[1]) < int(found[2]) <= MOST_SHARDS):
            raise ConfigError(
                f'a shard is given as I/N, such as "0/2" and "1/2", and not as "{text}": I counts '
                f"from 0 and is below N, which is at most {MOST_SHARDS}"
            )
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"
