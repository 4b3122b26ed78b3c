"""Your own environment, as a plugin.

millpond train cartpole --plugin examples/own_env.py --env Corridor --set env.kwargs.length=12 \
    --until-return 0.85
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import millpond


@millpond.register_env("Corridor")
class Corridor(gymnasium.Env[dict[str, Any], np.int64]):
    """Start in the middle and walk to the end that the sign points at. Each step costs 0.01."""

    def __init__(self, length: int = 8) -> None:
        self.observation_space = spaces.Dict(
            {"position": spaces.Box(-1.0, 1.0, (1,)), "sign": spaces.Discrete(2)}
        )
        self.action_space = spaces.Discrete(2)
        self._reach = length // 2
        self._position = self._sign = self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._position, self._sign, self._steps = 0, int(self.np_random.integers(2)), 0
        return self._observe(), {}

    def step(self, action: np.int64) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        self._position += 1 if action else -1
        self._steps += 1
        at_an_end = abs(self._position) == self._reach
        won = at_an_end and (self._position > 0) == self._sign
        out_of_time = self._steps >= 8 * self._reach
        return self._observe(), won - 0.01, at_an_end, out_of_time, {}

    def _observe(self) -> dict[str, Any]:
        position = np.array([self._position / self._reach], np.float32)
        return {"position": position, "sign": self._sign}
