"""The checks on priorities and keys, which client and server both make."""

from typing import Any, NoReturn

import numpy as np

from millpond_core.data.arrays import Array, to_numpy, widened
from millpond_core.data.spec import refuse
from millpond_core.errors import ConfigError, MillpondError

NOT_GIVEN = -1.0
"""As a window's first priority, this stands for the table's highest so far."""

_FLOAT32 = np.finfo(np.float32)


def checked_update(keys: Any, priorities: Any) -> tuple[Array, Array]:
    """Returns copies of the keys as int64 and of the priorities as float32.

    A priority that is above zero stays so, even if it is too small for a float32.
    """
    try:
        keys = to_numpy(keys)
        given = widened(to_numpy(priorities))
    except (TypeError, ValueError, RuntimeError) as error:
        raise MillpondError(f"keys and priorities must be arrays ({error})") from None
    if keys.ndim != 1 or keys.shape != given.shape:
        _refuse(f"keys {list(keys.shape)} and priorities {list(given.shape)} must both be [size]")
    if len(keys) and keys.dtype != np.int64:
        _refuse(f"keys are int64, as batch.info.key is, not {keys.dtype}")
    if given.dtype.kind not in "biuf":
        _refuse(f"priorities must be real numbers, not {given.dtype}")
    if len(given) and given.min() >= _FLOAT32.tiny and given.max() <= _FLOAT32.max:
        return keys.astype(np.int64), given.astype(np.float32)
    valid = (given >= 0) & (given <= _FLOAT32.max)
    if not valid.all():
        first = int(valid.argmin())
        _refuse(f"priority {first} is {given[first]}, but must be a finite float32 from 0 up")
    return keys.astype(np.int64), _as_stored(given)


def checked_first_priorities(
    priority: Any, real: Array, may_have_gaps: bool, new_axes: tuple[None, ...] = ()
) -> Array:
    """Returns a chunk's priorities as a float32 copy, or raises `ChunkError`.

    Args:
        priority: What the writer gave, which should be [T, B].
        real: The chunk's real steps. The others may have any priority.
        may_have_gaps: Whether a step may have `NOT_GIVEN`.
        new_axes: A None for each of those two axes that it comes without.
    """
    try:
        given = widened(to_numpy(priority))[*new_axes, ...]
    except (TypeError, ValueError, RuntimeError) as error:
        refuse(f"priority is not an array ({error})")
    if given.shape != real.shape or given.dtype.kind not in "biuf":
        refuse(
            f"priority must be a real number for each of {real.shape[0]} steps of {real.shape[1]} "
            f"lanes, not {given.dtype}{list(given.shape)}"
        )
    is_absent = ~real | (may_have_gaps & (given == NOT_GIVEN))
    valid = is_absent | ((given >= 0) & (given <= _FLOAT32.max))
    if not valid.all():
        step, lane = np.argwhere(~valid)[0]
        refuse(
            f"the priority at step {step} of lane {lane} is {given[step, lane]}, "
            "but must be a finite float32 from 0 up"
        )
    stored = _as_stored(np.where(is_absent, 0, given))
    stored[is_absent] = NOT_GIVEN
    return stored


def refuse_priorities(table: str) -> NoReturn:
    """Raises the error for asking priorities of a table that serves each step once."""
    raise ConfigError(f'table "{table}" serves paths, which have no priorities')


def _as_stored(priorities: Array) -> Array:
    return np.where(priorities > 0, np.maximum(priorities, _FLOAT32.tiny), 0).astype(np.float32)


def _refuse(fault: str) -> NoReturn:
    raise MillpondError(f"{fault}; no priority was changed")
