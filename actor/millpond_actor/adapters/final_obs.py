"""The final observations of a vector that resets a lane in the step that ends its episode."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from millpond_core.data.arrays import to_numpy, widened
from millpond_core.errors import ConfigError

_KEYS = ("final_obs", "final_observation")  # Gymnasium had the second before version 1.


def final_obs_in(info: Any) -> Any:
    """Returns the final observations in a step's info or extras, or None."""
    if isinstance(info, Mapping):
        for key in _KEYS:
            if info.get(key) is not None:
                return info[key]
    return None


class FinalObsCheck:
    """Finds a wrapper that changes observations, and passes the final ones on unchanged.

    It looks only at the first step that has any, since that makes the host wait for a GPU.
    """

    def __init__(self) -> None:
        self._is_done = False
        self._inner: tuple[set[bytes], Any, set[bytes]] | None = None

    def see_inner(self, obs: Any, info: Any) -> None:
        """Takes a step from under the wrappers."""
        if not self._is_done and (final := final_obs_in(info)) is not None:
            self._inner = _contents(obs), final, _contents(final)

    def check_outer(self, obs: Any, info: Any) -> None:
        """Takes the same step as the wrappers gave it, and raises `ConfigError` for that fault."""
        if self._inner is None:
            return
        (inner_obs, inner_final, contents), self._inner = self._inner, None
        self._is_done = True
        is_untouched = final_obs_in(info) is inner_final and _contents(inner_final) == contents
        if is_untouched and not _contents(obs) <= inner_obs:
            raise ConfigError(
                "a wrapper changes the observations but not the final ones, so values would "
                'bootstrap from the wrong input: have its step() change "final_obs" too'
            )


def _contents(value: Any) -> set[bytes]:
    """Returns the numbers of each array in a value, however that is nested."""
    if hasattr(value, "values") and hasattr(value, "keys"):
        value = list(value.values())
    if isinstance(value, tuple | list) or getattr(value, "dtype", None) == np.dtype(object):
        return set().union(*map(_contents, value))
    array = widened(to_numpy(value))
    return {array.astype(np.float32).tobytes()} if array.dtype.kind in "biuf" else set()
