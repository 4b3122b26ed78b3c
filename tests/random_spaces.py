"""Random nested spaces, and an environment that holds its actions to them. It is also a plugin."""

import gymnasium
import numpy as np
from gymnasium import spaces

import millpond

PLUGIN = __file__


def random_space(rng, depth=3):
    if depth and rng.random() < 0.75:
        parts = [random_space(rng, depth - 1) for _ in range(rng.integers(1, 4))]
        keys = [str(key) for key in rng.permutation(["kind", "a.b", "index", "z", "0"])]
        nested = [
            spaces.Tuple,
            spaces.OneOf,
            lambda _: spaces.Dict(list(zip(keys, parts, strict=False))),
        ]
        return nested[rng.integers(3)](parts)
    shape = [(), (1,), (3,), (2, 2)][rng.integers(4)]
    whole = ["int8", "uint8", "int32", "uint16", "int64"][rng.integers(5)]
    start = int(rng.integers(0 if whole[0] == "u" else -9, 9))
    real = ["float16", "float32", "float64"][rng.integers(3)]
    low = rng.choice([-np.inf, -1, 15], shape)
    high = np.where(rng.random(shape) < 0.3, np.inf, np.maximum(low, 0) + rng.integers(1, 9))
    sizes = rng.integers(1, 4, shape or 2)
    choices = [
        lambda: spaces.Discrete(int(rng.integers(1, 5)), start=start, dtype=whole),
        lambda: spaces.MultiDiscrete(sizes, whole, start=np.full(sizes.shape, start)),
        lambda: spaces.MultiBinary(shape or 3),
        lambda: spaces.Box(start, start + 5, shape, whole),
        lambda: spaces.Box(0, 1, shape, bool),
        lambda: spaces.Box(np.asarray(low, real), np.asarray(high, real), shape, real),
        lambda: spaces.Box(0, 255, (5, 6, 3), np.uint8),
    ]
    return choices[rng.integers(len(choices))]()


class Sampling(gymnasium.Env):
    """Shows samples of its space, and pays at random. Its episodes end in both ways."""

    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        reward, *ends = self.np_random.random(3)
        return self.observation_space.sample(), reward, ends[0] < 0.1, ends[1] < 0.1, {}


@millpond.register_env("RandomSpaces")
def random_spaces(seed):
    rng = np.random.default_rng(seed)
    return Sampling(random_space(rng), random_space(rng))
