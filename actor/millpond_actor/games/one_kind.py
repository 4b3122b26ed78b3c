"""A game whose agents differ in their spaces, as a vector of one kind of them, for `check-env`."""

from typing import Any, cast

import numpy as np

from millpond_actor.games.players import RandomPlayer
from millpond_actor.vectors.base import Flags, Step, Vector
from millpond_actor.vectors.multi_agent import MultiAgentVector
from millpond_core.data.tree import Tree, at, nest


def by_kind_of_agent(vector: Vector) -> dict[str, Vector]:
    """Returns a vector for each kind of agent, by the name of its first. Most have one kind."""
    if not isinstance(vector, MultiAgentVector):
        return {"": vector}
    first_seats = {agent.key: seat for seat, agent in reversed([*enumerate(vector.seats)])}
    if len(first_seats) == 1:
        return {vector.seats[0].name: vector}
    seats = sorted(first_seats.values())
    return {vector.seats[n].name: cast(Vector, _OneKind(vector, n, seats)) for n in seats}


class _OneKind:
    """The lanes of the other kinds are played at random, and are always skipped."""

    def __init__(self, vector: MultiAgentVector, seat: int, first_seats: list[int]) -> None:
        self.spaces = vector.spaces_of(seat)
        self._vector = vector
        self._key = vector.seats[seat].key
        self._others = [each for each in first_seats if each != seat]
        is_own = [agent.key == self._key for agent in vector.seats]
        self._lanes: Flags = np.tile(is_own, vector.lanes // vector.agents)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._vector, name)

    def reset(self, seed: int) -> Tree:
        vector = self._vector
        self._players = {
            vector.seats[n].key: RandomPlayer(vector.spaces_of(n), 0) for n in self._others
        }
        self._obs = vector.reset(seed)
        return at(self._obs, self._key)

    def step(self, own: Tree) -> Step:
        lanes = np.arange(len(self._lanes))
        actions = {k: p.act(at(self._obs, k), self._lanes, lanes) for k, p in self._players.items()}
        step = self._vector.step(nest(actions | {self._key: own}))
        self._obs = step.obs
        assert step.skip is not None
        return step._replace(
            next_obs=at(step.next_obs, self._key),
            terminated=step.terminated & self._lanes,
            truncated=step.truncated & self._lanes,
            skip=step.skip | ~self._lanes,
            obs=at(step.obs, self._key),
        )
