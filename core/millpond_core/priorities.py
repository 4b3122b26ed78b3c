"""The check on a priority update, which client and server both make."""

from typing import Any

import numpy as np

from millpond_core.arrays import BFLOAT16, Array, to_numpy, to_tensor
from millpond_core.errors import MillpondError

_FLOAT32 = np.finfo(np.float32)


def checked_update(keys: Any, priorities: Any) -> tuple[Array, Array]:
    """Copies, as int64 and float32. A priority too small for that stays above zero."""
    try:
        keys, given = to_numpy(keys), to_numpy(priorities)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MillpondError(f"keys and priorities must be arrays ({error})") from None
    if given.dtype == BFLOAT16:
        given = to_numpy(to_tensor(given.copy()).float())
    if keys.ndim != 1 or keys.shape != given.shape:
        fault = f"keys {list(keys.shape)} and priorities {list(given.shape)} must both be [size]"
    elif len(keys) and keys.dtype != np.int64:
        fault = f"keys are int64, as batch.info.key is, not {keys.dtype}"
    elif given.dtype.kind not in "biuf":
        fault = f"priorities must be real numbers, not {given.dtype}"
    elif not (good := (given >= 0) & (given <= _FLOAT32.max)).all():
        first = int(good.argmin())
        fault = f"priority {first} is {given[first]}, but must be a finite float32 from 0 up"
    else:
        held = np.where(given > 0, np.maximum(given, _FLOAT32.tiny), 0)
        return keys.astype(np.int64), held.astype(np.float32)
    raise MillpondError(f"{fault}; no priority was changed")
