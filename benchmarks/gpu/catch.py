"""A game with the frames of Atari that needs no emulator: move a paddle under a falling ball."""

from typing import Any

import gymnasium
import numpy as np
import numpy.typing as npt
from gymnasium import spaces

import millpond

Frames = npt.NDArray[np.uint8]
CELLS = 7
CELL_PIXELS = 12


@millpond.register_env("Catch")
class Catch(gymnasium.Env[Frames, np.int64]):
    """A catch pays 1 and a miss -1, so random play has a return of about -0.7."""

    observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frames, dict[str, Any]]:
        super().reset(seed=seed)
        self._ball_row = 0
        self._ball_column = int(self.np_random.integers(CELLS))
        self._paddle = CELLS // 2
        self._frames = np.stack([self._frame()] * 4)
        return self._frames, {}

    def step(self, action: np.int64) -> tuple[Frames, float, bool, bool, dict[str, Any]]:
        self._paddle = min(max(self._paddle + int(action) - 1, 0), CELLS - 1)
        self._ball_row += 1
        self._frames = np.stack([*self._frames[1:], self._frame()])
        has_landed = self._ball_row == CELLS - 1
        reward = has_landed * (1.0 if self._paddle == self._ball_column else -1.0)
        return self._frames, reward, has_landed, False, {}

    def _frame(self) -> Frames:
        cells = np.zeros((CELLS, CELLS), np.uint8)
        cells[-1, self._paddle] = 128
        cells[self._ball_row, self._ball_column] = 255
        return cells.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)
