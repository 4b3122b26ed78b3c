"""Gymnasium's NumPy CartPole vector, taught to reset single lanes, and to hide velocities."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

_REACH = np.array([4.8, 0.42], np.float32)
_POSITIONS = gymnasium.spaces.Box(-_REACH, _REACH)


class MaskedResets(VectorWrapper):
    """As it comes, the vector ignores `reset_mask` and spends a step on each reset.

    Those steps leave each chunk a little short of a batch. Making that up takes a step of every
    lane, and synchronous training would have to drop the surplus.
    """

    def __init__(self, env: CartPoleVectorEnv) -> None:
        super().__init__(env)
        self.metadata = {**env.metadata, "autoreset_mode": AutoresetMode.DISABLED}
        self._poles = env

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        poles, mask = self._poles, (options or {}).get("reset_mask")
        if mask is None or poles.state is None:
            return poles.reset(seed=seed, options=options)
        poles.state[:, mask] = poles.np_random.uniform(poles.low, poles.high, (4, mask.sum()))
        poles.steps[mask] = 0
        poles.prev_done[mask] = False
        return poles.state.T.astype(np.float32), {}


def cartpoles(lanes: int, **kwargs: Any) -> VectorEnv[Any, Any, Any]:
    envs = gymnasium.make_vec("CartPole-v1", lanes, "vector_entry_point", **kwargs)
    assert isinstance(envs, CartPoleVectorEnv)
    return MaskedResets(envs)


def without_velocity(render_mode: str | None = None, **kwargs: Any) -> gymnasium.Env[Any, Any]:
    env = gymnasium.make("CartPole-v1", render_mode=render_mode, **kwargs)
    return wrappers.TransformObservation(env, _positions, _POSITIONS)


def without_velocities(lanes: int, **kwargs: Any) -> VectorEnv[Any, Any, Any]:
    return wrappers.vector.TransformObservation(
        cartpoles(lanes, **kwargs), _positions, single_observation_space=_POSITIONS
    )


def _positions(obs: Any) -> Any:
    return obs[..., ::2]
