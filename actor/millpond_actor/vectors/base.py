"""The interface that an actor steps."""

from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
import numpy.typing as npt

from millpond_core.spaces import Spaces
from millpond_core.tree import Path, Tree, map_tree

Flags = npt.NDArray[np.bool_]


class Step(NamedTuple):
    """One step of every lane. Its arrays are good until the vector's next call."""

    next_obs: Tree  # what the action led to: at an episode's end, the final observation
    reward: npt.NDArray[Any]
    terminated: Flags
    truncated: Flags
    skip: Flags | None  # lanes that only reset, in a vector that spends a step on that
    obs: Tree  # to act on next
    info: dict[Path, npt.NDArray[Any]]  # the entries to record


class Vector(Protocol):
    """Lanes that step together, and start a new episode when one ends.

    ```
    obs = vector.reset()
    while ...:
        step = vector.step(act(obs))
        obs = step.obs
    ```
    """

    lanes: int
    spaces: Spaces

    def reset(self) -> Tree: ...
    def step(self, actions: npt.NDArray[Any]) -> Step: ...
    def close(self) -> None: ...


def copied(tree: Tree) -> Tree:
    return map_tree(np.array, tree)


def legal(actions: npt.NDArray[Any], space: gymnasium.Space[Any]) -> npt.NDArray[Any]:
    """A copy in the space's dtype and bounds. What is recorded stays what the policy drew."""
    if isinstance(space, gymnasium.spaces.Box):
        whole = not np.issubdtype(space.dtype, np.floating)
        actions = np.clip(np.rint(actions) if whole else actions, space.low, space.high)
    return actions.astype(space.dtype)
