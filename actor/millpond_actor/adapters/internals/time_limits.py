"""Reads and sets the clocks of `TimeLimit` wrappers, through their private `_elapsed_steps`.

A restored episode must be truncated on the same step as the original. Gymnasium has no public way
to read how many steps a `TimeLimit` has counted, and only a reset sets that count.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit


class TimeLimits:
    """The `TimeLimit` wrappers of one environment, outermost first."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self._limits: list[Any] = []
        while isinstance(env, gymnasium.Wrapper):
            if isinstance(env, TimeLimit):
                self._limits.append(env)
            env = env.env

    def clocks(self) -> list[int]:
        """Returns how many steps of the present episode each has counted."""
        return [limit._elapsed_steps or 0 for limit in self._limits]

    def set_clocks(self, clocks: Sequence[int]) -> None:
        for limit, clock in zip(self._limits, clocks, strict=True):
            limit._elapsed_steps = clock
