"""Saves and restores what an environment's wrappers remember, through their private attributes.

An environment's `clone_state` knows nothing of the clock of a `TimeLimit` round it, of a stack of
frames, or of a count of lives. Gymnasium has no public way to read or set those.
"""

import copy
from collections import deque
from collections.abc import Mapping
from numbers import Number
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from millpond_actor.adapters.wrappers import layers

_OF_GYMNASIUM_MAKE = (TimeLimit, OrderEnforcing, PassiveEnvChecker)
_SCALARS = (Number, str, bytes, np.generic, type(None))
_GENERATORS = (np.random.Generator, np.random.RandomState)


def save_wrappers(env: gymnasium.Env[Any, Any]) -> Any:
    """Returns a copy of each wrapper's plain data, and of the generator that they may draw from."""
    *wrappers, game = layers(env)
    # What a wrapper shares with the game is the game's to restore.
    shared = {id(each) for each in vars(game).values() if not isinstance(each, _SCALARS)}
    states = [
        {
            name: each
            for name, each in vars(wrapper).items()
            if id(each) not in shared and _is_data(each)
        }
        for wrapper in wrappers
    ]
    may_draw = not all(isinstance(each, _OF_GYMNASIUM_MAKE) for each in wrappers)
    return copy.deepcopy(states), game.np_random.bit_generator.state if may_draw else None


def restore_wrappers(env: gymnasium.Env[Any, Any], saved: Any) -> None:
    """Undoes all that has happened to the wrappers since `save_wrappers`."""
    *wrappers, game = layers(env)
    states, generator = copy.deepcopy(saved)
    for wrapper, state in zip(wrappers, states, strict=True):
        present = vars(wrapper)
        present |= {name: each for name, each in state.items() if _is_data(present.get(name))}
    if generator:
        game.np_random.bit_generator.state = generator


def _is_data(value: Any) -> bool:
    """Tells whether a value can be copied to another process, unlike a file or a function."""
    if isinstance(value, Mapping):
        return isinstance(value, dict) and _is_data([*value.items()])
    if isinstance(value, list | tuple | set | deque):
        return all(map(_is_data, value))
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return isinstance(value, _SCALARS + _GENERATORS)
