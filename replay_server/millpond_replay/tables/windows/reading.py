"""Which fields of which steps a batch of windows has."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.batch import Column
from millpond_core.data.spec import Spec
from millpond_core.data.tree import KeyPath


class Reading(NamedTuple):
    """The fields to gather.

    Attributes:
        paths: All of them.
        of_first_step: Those that are read only at a window's first step after its `history`.
        of_last_step: Those that are read only at its last unmasked step.
    """

    paths: Sequence[KeyPath]
    of_first_step: Sequence[KeyPath] = ()
    of_last_step: Sequence[KeyPath] = ()
    history: int = 0

    @classmethod
    def of_transitions(cls, paths: Sequence[KeyPath], spec: Spec, history: int) -> Self:
        """Reads each X where a window starts, and each next_X where it stops."""
        bases = set(spec.pairs.values())
        first, last = ([each for each in paths if each in group] for group in (bases, spec.pairs))
        return cls(paths, first, last, history)

    def gather(
        self,
        get: Callable[[Array, Sequence[KeyPath]], dict[KeyPath, Column]],
        slots: Array,
        mask: Array,
    ) -> dict[KeyPath, Column]:
        """Has `get` fetch the fields of windows whose `slots` and `mask` are [N, length]."""
        if not (self.of_first_step or self.of_last_step):
            return get(slots, self.paths)
        last = np.maximum((mask * np.arange(mask.shape[1])).max(axis=1), self.history)
        partly = {*self.of_first_step, *self.of_last_step}
        columns = get(slots, [each for each in self.paths if each not in partly])
        columns |= get(slots[:, [self.history]], self.of_first_step)
        columns |= get(np.take_along_axis(slots, last[:, None], axis=1), self.of_last_step)
        return {path: columns[path] for path in self.paths}
