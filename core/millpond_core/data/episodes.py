"""Episodes, put together from the pieces in which a table lists its steps."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from millpond_core.data.batch import Batch, FlatBatch

BEGINS = ("begins",)
"""This entry of a piece's info is true where a step does not follow the one listed before it."""


def episodes_in(pieces: Iterable[FlatBatch]) -> Iterator[Batch]:
    """Yields each episode as [T, ...] NumPy arrays. The pieces have [steps, ...] plain arrays."""
    parts: list[FlatBatch] = []
    for piece in pieces:
        begins = piece.info[BEGINS]
        bounds = np.unique([0, *np.flatnonzero(begins), len(begins)])
        for start, end in itertools.pairwise(bounds):
            if begins[start] and parts:
                yield _joined(parts)
                parts = []
            parts.append(_steps_of(piece, slice(start, end)))
    if parts:
        yield _joined(parts)


def _steps_of(piece: FlatBatch, steps: slice) -> FlatBatch:
    return piece.converted(lambda arrays: {key: each[steps] for key, each in arrays.items()})


def _joined(parts: list[FlatBatch]) -> Batch:
    whole = FlatBatch.joined(parts)
    info = {path: each for path, each in whole.info.items() if path != BEGINS}
    return FlatBatch(whole.columns, {}, info).as_numpy()
