"""Knows whether a writer's next steps follow on from the last that it stored."""

import hashlib

from millpond_core.data.chunk import Chunk
from millpond_core.errors import ChunkError


class Continuity:
    """A `with` block around each call that writes one set of lanes.

    After a call that failed, nobody knows whether the caller will write those steps again or skip
    them. So the next steps come after a gap: a needless cut is harmless, and a wrong join is not.
    Only a call that timed out and is made again, with the very same steps, leaves no gap.
    """

    def __init__(self) -> None:
        self._has_gap = False
        self._offered: Chunk | None = None
        self._timed_out: bytes | None = None  # The digest of the steps that had no room.

    def has_gap_before(self, steps: Chunk) -> bool:
        """Takes the steps of this call. If it says yes, cut the lanes and call `note_cut`."""
        self._offered = steps
        if self._timed_out:
            self._has_gap |= _digest(steps) != self._timed_out
            self._timed_out = None
        return self._has_gap

    def note_cut(self) -> None:
        """Notes that the lanes have been cut, so the next steps follow on again."""
        self._has_gap = False

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        offered, self._offered = self._offered, None
        # A refusal with a number is the server's, which has made the gap itself.
        if error is None or (isinstance(error, ChunkError) and error.chunk is not None):
            return
        if isinstance(error, TimeoutError) and offered:
            self._timed_out = _digest(offered)
        else:
            self._has_gap = True


def _digest(steps: Chunk) -> bytes:
    steps = steps.on_host()
    digest = hashlib.sha256()
    for path in sorted(steps.columns):
        digest.update(steps.columns[path].tobytes())
    return digest.digest()
