"""Some windows of a batch, with all that a table says of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.batch import Column
from millpond_core.data.tree import KeyPath
from millpond_core.tensors.convert import concatenate

STEP_INFO = {"mask": "bool", "version": "int64", "first": "bool"}
"""The entries of `info` that every step has, with their dtypes."""

STEP_INFO_BYTES = sum(np.dtype(each).itemsize for each in STEP_INFO.values())


class Part(NamedTuple):
    """The windows that come from one source. `state` is empty unless the table keeps any."""

    columns: dict[KeyPath, Column]
    state: dict[KeyPath, Column]
    info: dict[str, Array]

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        first = parts[0]
        if len(parts) == 1:
            return first
        return cls(
            columns={p: concatenate([part.columns[p] for part in parts]) for p in first.columns},
            state={p: concatenate([part.state[p] for part in parts]) for p in first.state},
            info={n: np.concatenate([part.info[n] for part in parts]) for n in first.info},
        )


def uniform_info(step_info: Mapping[str, Array], keys: Array) -> dict[str, Array]:
    """Returns the info of windows from source 0 with weight 1, for the caller to fill in."""
    return {
        **step_info,
        "key": keys,
        "source": np.zeros(len(keys), np.int64),
        "weight": np.ones(len(keys), np.float32),
        "priority": np.zeros(len(keys), np.float32),
        "probability": np.zeros(len(keys), np.float32),
    }
