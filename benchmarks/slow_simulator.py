"""A plugin: CartPole as a simulator that takes 20 ms over each step of its lanes, off this core."""

import time
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper

import millpond

STEP_SECONDS = 0.02


class Waiting(VectorWrapper):
    def step(self, actions: Any) -> Any:
        time.sleep(STEP_SECONDS)
        return self.env.step(actions)


@millpond.register_env("SlowCartPole", vector=True)
def slow_cartpole(lanes: int) -> VectorEnv[Any, Any, Any]:
    return Waiting(gymnasium.make_vec("CartPole-v1", lanes))
