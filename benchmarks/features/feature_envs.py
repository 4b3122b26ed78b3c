"""The environments that features are timed on, as a plugin. No preset was tuned on any of them."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import millpond


class Noise(gymnasium.Env[Any, Any]):
    """Shows samples of any space for 100 steps, and computes for `seconds` in each step."""

    action_space = Discrete(5)

    def __init__(self, space: gymnasium.Space[Any], seconds: float = 0.0) -> None:
        self.observation_space = space
        self._samples = [space.sample() for _ in range(101)]
        self._seconds = seconds
        self._step = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._step = 0
        return self._samples[0], {}

    def step(self, action: Any) -> Any:
        until = time.thread_time() + self._seconds if self._seconds else 0.0
        while until and time.thread_time() < until:
            pass
        self._step += 1
        return self._samples[self._step], float(action == 0), False, self._step == 100, {}


def floats(size: int) -> Box:
    return Box(-1, 1, (size,))


def pixels(*shape: int) -> Box:
    return Box(0, 255, shape, np.uint8)


def spread(agents: int) -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(N=agents)


def board_game(name: str) -> Any:
    import pettingzoo

    return pettingzoo.make("aec", f"classic/{name}-v3")


ENVS: dict[str, Callable[[], Any]] = {
    "Rgb48": lambda: Noise(pixels(48, 48, 3)),
    "Stack84": lambda: Noise(pixels(4, 84, 84)),
    "Floats12": lambda: Noise(floats(12)),
    "Floats200": lambda: Noise(floats(200)),
    "Dict3": lambda: Noise(Dict(a=floats(8), b=floats(3), c=Discrete(6))),
    "Dict20": lambda: Noise(Dict({f"entry{n}": floats(32) for n in range(20)})),
    "Quick": lambda: Noise(floats(12), seconds=5e-5),
    "Slow": lambda: Noise(floats(12), seconds=1e-3),
    "Spread2": partial(spread, 2),
    "Spread8": partial(spread, 8),
    "TicTacToe": partial(board_game, "tictactoe"),
    "ConnectFour": partial(board_game, "connect_four"),
}
for name, make in ENVS.items():
    millpond.register_env(name)(make)
