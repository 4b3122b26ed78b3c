"""The interface that an actor steps."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import numpy.typing as npt

from millpond_actor.vectors.actions import legal
from millpond_actor.vectors.seeds import Ids, Numbering, Seeds
from millpond_core.errors import ConfigError, EnvError
from millpond_core.spaces import Spaces
from millpond_core.tree import Path, Tree, map_tree, nest

Flags = npt.NDArray[np.bool_]


class Identity(NamedTuple):
    """Actors of one run agree on the first three."""

    id: str
    version: str = ""
    config_hash: int = 0
    runner: str = "native"
    workers: int = 1


class Moved(NamedTuple):
    """A step, before the lanes that it ended start again."""

    next_obs: Tree
    reward: npt.NDArray[Any]
    terminated: Flags
    truncated: Flags
    info: dict[Path, npt.NDArray[Any]]
    skip: Flags | None = None


class Step(NamedTuple):
    """One step of every lane. Its arrays are good until the vector's next call."""

    next_obs: Tree  # what the action led to: at an episode's end, the final observation
    reward: npt.NDArray[Any]
    terminated: Flags
    truncated: Flags
    skip: Flags | None  # lanes that only reset, in a vector that spends a step on that
    obs: Tree  # to act on next
    info: dict[str, Tree]  # the entries to record
    episode_id: Ids  # of the episode that the step belongs to
    seed: Seeds


@dataclass
class Snapshot:
    """`states` has what each lane's environment gave."""

    states: list[Any]
    _identity: Identity = field(repr=False)
    _rest: Any = field(repr=False)


class Vector(ABC):
    """Lanes that step together, and start a new episode when one ends.

    ```
    obs = vector.reset(seed=0)
    while ...:
        step = vector.step(act(obs))
        obs = step.obs
    ```
    """

    reseeds = False
    """Whether each episode gets a seed of its own. If not, a lane has one generator for all."""

    def __init__(self, lanes: int, spaces: Spaces, identity: Identity) -> None:
        self.lanes, self.spaces, self.identity = lanes, spaces, identity
        self.numbering = Numbering()
        self._ids: Ids = np.zeros(lanes, np.int64)
        self._seeds: Seeds = np.zeros(lanes, np.uint32)
        self._obs: Tree = None  # None until a reset, and after a failure
        self._closed = False

    def reset(self, seed: int | Sequence[int] | None = None) -> Tree:
        """Lane i gets `seed + i`, or `seed[i]`, or with None the next unused seed."""
        self._check_open()
        self._ids, self._seeds = self.numbering.begin(seed, self.lanes)
        self._obs = None
        self._obs = self._reset(self._seeds)
        return self._obs

    def step(self, actions: Tree) -> Step:
        self._check_running()
        actions = legal(actions, self.spaces.action, self.lanes)
        self._obs, ids, seeds = None, self._ids, self._seeds
        next_obs, reward, terminated, truncated, info, skip = self._step(actions)
        obs, ended = next_obs, terminated | truncated
        if count := int(np.count_nonzero(ended)):
            next_obs, reward = copied(next_obs), np.array(reward)
            self._ids, self._seeds = ids.copy(), seeds.copy()
            self._ids[ended], fresh = self.numbering.take(count)
            if self.reseeds:
                self._seeds[ended] = fresh
            obs = self._restart(ended, self._seeds, next_obs)
        self._obs = obs
        return Step(next_obs, reward, terminated, truncated, skip, obs, nest(info), ids, seeds)

    def clone_state(self) -> Snapshot:
        self._check_running()
        states, clocks = self._clone()
        rest = clocks, copied(self._obs), self._ids, self._seeds, copy.copy(self.numbering)
        return Snapshot(states, self.identity, rest)

    def restore_state(self, snapshot: Snapshot) -> Tree:
        """Restores every lane or none, and returns the observations. Seeds repeat from there."""
        self._check_open()
        if not isinstance(snapshot, Snapshot):
            raise EnvError(f"a snapshot comes from clone_state(), unlike {type(snapshot).__name__}")
        if (len(snapshot.states), snapshot._identity[:3]) != (self.lanes, self.identity[:3]):
            raise EnvError(
                f"this snapshot has {len(snapshot.states)} lanes of {snapshot._identity[:3]}, "
                f"but the vector has {self.lanes} of {self.identity[:3]}"
            )
        clocks, obs, ids, seeds, numbering = snapshot._rest
        before, self._obs = self._obs, None
        if before is None:
            self._reset(seeds)  # an environment need not have any state before its first reset
        backup = self._clone()
        try:
            self._restore(snapshot.states, clocks)
        except EnvError:
            self._restore(*backup)
            self._obs = before
            raise
        self._obs, self._ids, self._seeds = copied(obs), ids, seeds
        self.numbering = copy.copy(numbering)
        return self._obs

    def state_hash(self) -> list[Any]:
        self._check_running()
        return self._hashes()

    def render(self, lane: int = 0) -> npt.NDArray[np.uint8]:
        """A frame of [height, width, 3] bytes."""
        self._check_running()
        if not 0 <= lane < self.lanes:
            raise EnvError(f"there is no lane {lane} among {self.lanes}")
        if (frame := self._render(lane)) is None:
            self._cannot("render")
        frame = np.array(frame)
        if frame.ndim != 3 or frame.shape[2] != 3 or frame.dtype != np.uint8:
            found = f"{frame.dtype}{list(frame.shape)}"
            raise EnvError(f"a frame must be uint8[height, width, 3], not {found}", lane)
        return frame

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a vector owns its simulators, and cannot be copied: use clone_state()")

    @abstractmethod
    def _reset(self, seeds: Seeds) -> Tree: ...

    @abstractmethod
    def _step(self, actions: Tree) -> Moved: ...

    @abstractmethod
    def _restart(self, ended: Flags, seeds: Seeds, next_obs: Tree) -> Tree:
        """Every lane's observation, once those that `ended` have begun new episodes."""

    @abstractmethod
    def _render(self, lane: int) -> Any: ...

    @abstractmethod
    def _close(self) -> None: ...

    def _clone(self) -> tuple[list[Any], list[Any]]:
        """Each lane's state, and the clocks of its time limits."""
        self._cannot("clone_state")

    def _restore(self, states: list[Any], clocks: list[Any]) -> None:
        self._cannot("restore_state")

    def _hashes(self) -> list[Any]:
        self._cannot("state_hash")

    def _cannot(self, method: str) -> NoReturn:
        hint = ' in its own vector; try the runner "sequential"' * (
            self.identity.runner == "native"
        )
        raise ConfigError(f'environment "{self.identity.id}" cannot {method}{hint}')

    def _check_open(self) -> None:
        if self._closed:
            raise EnvError("this vector is closed")

    def _check_running(self) -> None:
        self._check_open()
        if self._obs is None:
            raise EnvError("this vector needs reset() first, as it does after a failure")


def copied(tree: Tree) -> Tree:
    return map_tree(np.array, tree)
