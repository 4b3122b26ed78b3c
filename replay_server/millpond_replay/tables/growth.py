"""Follows what a table with compressed fields really takes, since only its steps can tell."""

import logging
from collections.abc import Mapping

from millpond_core.data.spec import Field, refuse
from millpond_core.data.tree import KeyPath
from millpond_replay.tables import memory
from millpond_replay.tables.rows.host import HostBacking

log = logging.getLogger("millpond")

_STEPS_PER_ESTIMATE = 256
_SURPRISE_BYTES = 256 << 20  # A table that outgrows its plan by less than this gets no warning.
_FULLEST = 0.9  # A table that has outgrown its plan stops at this share of the memory.


class Growth:
    """Warns when a table heads for far more memory than was planned, and stops it near the limit.

    Args:
        table: The table's name.
        capacity: Its capacity in steps.
        fields: The fields that it stores for every step.
        backing: Its memory, with the compression ratios of its first chunk.
    """

    def __init__(
        self, table: str, capacity: int, fields: Mapping[KeyPath, Field], backing: HostBacking
    ) -> None:
        self._table = table
        self._capacity = capacity
        self._fields = fields
        self._backing = backing
        self._room = memory.room(memory.HOST)
        self._planned = capacity * backing.step_bytes(fields)
        self._warned_of = self._planned

    def check(self, stored_bytes: int) -> None:
        """Raises `ChunkError` if more steps would have the process killed for its memory."""
        if ratios := self._backing.take_recent_ratios(_STEPS_PER_ESTIMATE):
            step_bytes = sum(each.nbytes * ratios.get(p, 1) for p, each in self._fields.items())
            self._warn_of(round(self._capacity * step_bytes))
        if stored_bytes > max(self._planned, _FULLEST * self._room):
            refuse(
                f'table "{self._table}" holds {_in_words(stored_bytes)} of the '
                f"{_in_words(self._room)} that this machine has for it, because its steps compress "
                "less than its first ones did: lower its capacity, or give the server more memory"
            )

    def _warn_of(self, when_full: int) -> None:
        has_doubled = when_full > max(2 * self._warned_of, self._warned_of + _SURPRISE_BYTES)
        no_longer_fits = self._warned_of <= self._room < when_full
        if has_doubled or no_longer_fits:
            self._warned_of = when_full
            log.warning(
                'the steps of table "%s" compress less than its first ones did: when full it will '
                "take about %s, not %s, and this machine has %s for it%s",
                self._table,
                _in_words(when_full),
                _in_words(self._planned),
                _in_words(self._room),
                "; lower its capacity" if when_full > self._room else "",
            )


def _in_words(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
