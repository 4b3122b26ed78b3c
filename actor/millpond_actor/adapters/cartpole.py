"""CartPole as a fast vector, and a form of it that hides the velocities, to test memory with."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import VectorEnv

from millpond_actor.adapters.internals.cartpole_vector import MaskedResets

ID = "CartPole-v1"
_LARGEST_POSITIONS = np.array([4.8, 0.42], np.float32)  # These are the cart's and the pole's.
_POSITIONS = gymnasium.spaces.Box(-_LARGEST_POSITIONS, _LARGEST_POSITIONS)


def vector(lanes: int, **kwargs: Any) -> VectorEnv[Any, Any, Any]:
    """Returns Gymnasium's NumPy vector, changed so that it spends no step on a reset."""
    envs = gymnasium.make_vec(ID, lanes, "vector_entry_point", **kwargs)
    assert isinstance(envs, CartPoleVectorEnv)
    return MaskedResets(envs)


def single_without_velocity(
    render_mode: str | None = None, **kwargs: Any
) -> gymnasium.Env[Any, Any]:
    """Returns one CartPole that shows only the cart's position and the pole's angle."""
    env = gymnasium.make(ID, render_mode=render_mode, **kwargs)
    return wrappers.TransformObservation(env, _positions, _POSITIONS)


def vector_without_velocity(lanes: int, **kwargs: Any) -> VectorEnv[Any, Any, Any]:
    """Returns a fast vector of the CartPoles that `single_without_velocity` makes."""
    return wrappers.vector.TransformObservation(
        vector(lanes, **kwargs), _positions, single_observation_space=_POSITIONS
    )


def _positions(obs: Any) -> Any:
    return obs[..., ::2]
