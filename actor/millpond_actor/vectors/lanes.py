"""Single environments as lanes, and a group of them that one thread steps."""

import copy
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

from millpond_actor.vectors.board import Board
from millpond_core.errors import ConfigError, EnvError, MillpondError
from millpond_core.spaces import Spaces
from millpond_core.tree import Tree, dotted, flatten, nest

ABILITIES = ("clone_state", "restore_state", "state_hash", "render")


class Description(NamedTuple):
    spaces: str  # as JSON
    version: str
    config_hash: int  # or 0
    abilities: frozenset[str]


class Lane(Protocol):
    """It reads its action from its row of the board, and writes its results there."""

    def describe(self) -> Description: ...
    def attach(self, board: Board, row: int) -> None: ...
    def reset(self, seed: int, options: dict[str, Any]) -> None: ...
    def step(self) -> dict[str, Any] | None:
        """Its info, or None if the board has that too."""

    def clone_state(self) -> tuple[Any, list[int]]: ...
    def restore_state(self, state: Any, clocks: list[int]) -> None: ...
    def state_hash(self) -> Any: ...
    def render(self) -> Any: ...
    def close(self) -> None: ...


class Failure(NamedTuple):
    """An exception as text, which unlike the exception itself can always leave a process."""

    summary: str
    traceback: str = ""
    of_config: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, MillpondError | gymnasium.error.DependencyNotInstalled):
            of_config = isinstance(error, ConfigError | gymnasium.error.DependencyNotInstalled)
            return cls(str(error), "", of_config)
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))

    def error(self, prefix: str, lane: int | None = None) -> MillpondError:
        text = prefix + self.summary
        error = ConfigError(text) if self.of_config else EnvError(text, lane)
        if self.traceback:
            error.add_note(self.traceback.rstrip())
        return error


class Group:
    def __init__(self, make: Callable[[], Lane]) -> None:
        self._make = make
        self._lanes: dict[int, Lane] = {}

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """By lane, its result or its `Failure`. One that fails does not stop the others."""
        results: dict[int, Any] = {}
        for number, given in arguments.items():
            try:
                if method == "create":
                    self._lanes[number] = self._make()
                    results[number] = self._lanes[number].describe()
                else:
                    results[number] = getattr(self._lanes[number], method)(*given)
            except (Exception, SystemExit) as error:
                results[number] = Failure.of(error)
                if method == "create":
                    break
        return results

    def attach(self, board: Board) -> None:
        for number, lane in self._lanes.items():
            lane.attach(board, number)

    def close(self) -> None:
        while self._lanes:
            with suppress(Exception):  # it must not keep the others open, or hide an earlier error
                self._lanes.popitem()[1].close()


def identity_of(attribute: Callable[[str], Any]) -> tuple[str, int]:
    """The version and the config hash that an environment states, or "" and 0."""
    version, config_hash = attribute("version"), attribute("config_hash") or 0
    if not (isinstance(config_hash, int | np.integer) and 0 <= config_hash < 2**64):
        raise ConfigError(f"an environment's config_hash must be a uint64, not {config_hash!r}")
    return str(version) if isinstance(version, str | int | float) else "", int(config_hash)


class GymnasiumLane:
    def __init__(self, make: Callable[[], Any], info_keys: frozenset[str]) -> None:
        self._env, self._info_keys = make(), info_keys
        if not isinstance(self._env, gymnasium.Env):
            raise ConfigError(f"an environment must be a gymnasium.Env, unlike {self._env!r}")
        self._limits: list[Any] = []
        inner = self._env
        while isinstance(inner, gymnasium.Wrapper):
            self._limits += [inner] if isinstance(inner, TimeLimit) else []
            inner = inner.env

    def describe(self) -> Description:
        env = self._env
        able = {name for name in ABILITIES if callable(self._attribute(name))}
        if type(env.unwrapped).render is gymnasium.Env.render:
            able.remove("render")
        spaces = Spaces(env.observation_space, env.action_space).to_json()
        return Description(spaces, *identity_of(self._attribute), frozenset(able))

    def attach(self, board: Board, row: int) -> None:
        self._board, self._row = board, row
        self._obs = {path: array[row, ...] for path, array in board.obs.items()}

    def reset(self, seed: int, options: dict[str, Any]) -> None:
        result = self._env.reset(seed=seed, options=copy.deepcopy(options) if options else None)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise MillpondError("reset() must return (obs, info)")
        self._show(result[0])

    def step(self) -> dict[str, Any]:
        action = nest({path: each[self._row].copy() for path, each in self._board.actions.items()})
        result = self._env.step(action)
        if not (isinstance(result, tuple) and len(result) == 5):
            raise MillpondError("step() must return (obs, reward, terminated, truncated, info)")
        obs, reward, terminated, truncated, info = result
        self._show(obs)
        reward = reward.item() if isinstance(reward, np.ndarray) else float(reward)
        outcomes: Any = self._board.outcomes
        outcomes[self._row] = reward, 0, 1, bool(terminated), bool(truncated), 0
        # The others stay only as names, for an error to suggest.
        return {k: copy.deepcopy(v) if k in self._info_keys else None for k, v in info.items()}

    def clone_state(self) -> tuple[Any, list[int]]:
        clocks = [limit._elapsed_steps or 0 for limit in self._limits]
        return copy.deepcopy(self._attribute("clone_state")()), clocks

    def restore_state(self, state: Any, clocks: list[int]) -> None:
        self._attribute("restore_state")(copy.deepcopy(state))
        for limit, clock in zip(self._limits, clocks, strict=True):
            limit._elapsed_steps = clock

    def state_hash(self) -> Any:
        return self._attribute("state_hash")()

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _attribute(self, name: str) -> Any:
        return self._env.get_wrapper_attr(name) if self._env.has_wrapper_attr(name) else None

    def _show(self, obs: Tree) -> None:
        leaves = flatten(obs)
        if leaves.keys() != self._obs.keys():
            found, wanted = (sorted(map(dotted, each)) for each in (leaves, self._obs))
            raise MillpondError(f"its observation has the entries {found}, but its space {wanted}")
        for path, row in self._obs.items():
            leaf = np.asarray(leaves[path])
            if leaf.shape != row.shape or not (
                leaf.dtype == row.dtype or np.can_cast(leaf.dtype, row.dtype, "same_kind")
            ):
                entry = f' "{dotted(path)}"' if path else ""
                raise MillpondError(
                    f"its observation{entry} is {leaf.dtype}{list(leaf.shape)}, "
                    f"but its space has {row.dtype}{list(row.shape)}"
                )
            row[...] = leaf
