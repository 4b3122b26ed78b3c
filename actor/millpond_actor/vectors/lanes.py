"""The interface of a single environment, and a group of them that one thread steps."""

from bdb import BdbQuit
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeAlias

from millpond_actor.vectors.failure import Failure
from millpond_actor.vectors.shared_arrays import SharedArrays
from millpond_actor.vectors.traits import Traits
from millpond_core.data.tree import KeyPath

SNAPSHOT_ABILITIES = ("clone_state", "restore_state")
ABILITIES = (*SNAPSHOT_ABILITIES, "state_hash", "render")
"""The methods of a `Lane` that its environment need not support."""

Arguments: TypeAlias = Mapping[int, tuple[Any, ...]]
"""The lanes to call, by number, each with the arguments of its call."""


class Agent(NamedTuple):
    """One of a game's possible agents.

    Attributes:
        name: Its name in the game, as text.
        key: Where its spaces are in those of its vector, if the game's agents differ in theirs.
    """

    name: str
    key: KeyPath


class LaneDescription(NamedTuple):
    """What a lane says of its environment. All the lanes of a vector must say the same.

    Attributes:
        spaces: The spaces, as JSON.
        version: The version that the environment states, or "".
        config_hash: The hash that the environment states, or 0.
        abilities: Those of `ABILITIES` that it supports.
        traits: What its attributes and its wrappers show.
        agents: The agents of a multi-agent game, or none for any other environment.
    """

    spaces: str
    version: str
    config_hash: int
    abilities: frozenset[str]
    traits: Traits = Traits()
    agents: tuple[Agent, ...] = ()


class Lane(Protocol):
    """One environment. It reads its action from its row of the shared arrays, and answers there.

    It is called from one thread: first `describe`, then `attach`, and then the rest.
    """

    def describe(self) -> LaneDescription: ...

    def attach(self, arrays: SharedArrays, row: int) -> None: ...

    def reset(self, seed: int, options: dict[str, Any], new_game: bool) -> bool:
        """Starts an episode, and writes its first observation.

        Returns whether its game goes on after a lost life, which it must not for a `new_game`.
        """

    def generator_seed(self) -> int | None:
        """Returns the seed of Gymnasium's `np_random`, or None if it is not known."""

    def step(self) -> dict[str, Any] | None:
        """Writes the observation and outcome. Returns the info, or None if the outcome has it."""

    def clone_state(self) -> tuple[Any, Any]:
        """Returns the environment's state, and that of its wrappers."""

    def restore_state(self, state: Any, of_wrappers: Any) -> None: ...

    def state_hash(self) -> Any: ...

    def render(self) -> Any: ...

    def close(self) -> None: ...


class LaneGroup:
    """The lanes of one worker."""

    def __init__(self, make_lane: Callable[[], Lane]) -> None:
        self._make_lane = make_lane
        self._lanes: dict[int, Lane] = {}

    def call(self, method: str, arguments: Arguments) -> dict[int, Any]:
        """Calls a method of `Lane` on some lanes, or makes them if `method` is "create".

        Returns:
            Each lane's result or `Failure`. A lane whose method fails does not stop the others.
        """
        if method == "create":
            return self._create(arguments)
        results: dict[int, Any] = {}
        for number, given in arguments.items():
            try:
                results[number] = getattr(self._lanes[number], method)(*given)
            except BdbQuit:
                raise  # Otherwise the debugger would stop again in every other lane.
            except (Exception, SystemExit) as error:
                results[number] = Failure.of(error)
        return results

    def attach(self, arrays: SharedArrays) -> None:
        for number, lane in self._lanes.items():
            lane.attach(arrays, number)

    def close(self) -> None:
        while self._lanes:
            _, lane = self._lanes.popitem()
            # An error here must not keep the others open, or hide an earlier error.
            with suppress(Exception):
                lane.close()

    def _create(self, numbers: Iterable[int]) -> dict[int, LaneDescription | Failure]:
        """Makes lanes, and stops at the first that fails."""
        results: dict[int, LaneDescription | Failure] = {}
        for number in numbers:
            try:
                self._lanes[number] = self._make_lane()
                results[number] = self._lanes[number].describe()
            except (Exception, SystemExit) as error:
                results[number] = Failure.of(error)
                break
        return results
