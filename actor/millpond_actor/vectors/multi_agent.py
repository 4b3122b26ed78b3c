"""A vector of games that have several agents. Each agent is a lane.

An agent's step runs from one of its turns to its next, or to the end of its episode, and has the
rewards in between. It is reported as it ends, and on all other steps of the vector its lane is
skipped. The game restarts once the last agent has left.
"""

from typing import Any, NamedTuple

import numpy as np

from millpond_actor.vectors.base import Flags, Step, Transition, Vector
from millpond_actor.vectors.info import InfoPicker, batched
from millpond_actor.vectors.lane_pool import LanePool
from millpond_actor.vectors.seeds import Seeds, one_seed
from millpond_actor.vectors.shared_arrays import BLANK_OUTCOME
from millpond_core.data.tree import Tree, at, flatten, nest
from millpond_core.policies.spaces.entries import placeholder
from millpond_core.policies.spaces.supported import Spaces


class AgentsStep(NamedTuple):
    """What a game's `step` returns. Each list has an item for each of its agents.

    Attributes:
        acting: Whether it is the agent's turn now.
        stepped: Whether a step of the agent has just ended.
        infos: The agent's info.
        scores: The agent's rewards in this game so far.
        is_over: Whether no agent is left.
        lacks_final_obs: Whether any agent was truncated with no observation.
    """

    acting: list[bool]
    stepped: list[bool]
    infos: list[dict[str, Any]]
    scores: list[float]
    is_over: bool
    lacks_final_obs: bool


class MultiAgentVector(Vector):
    """Takes ownership of a pool's games. Agent a of game g is the lane `g * agents + a`.

    Args:
        pool: The games.
        picker: Picks the entries of `info` to record.
        options: The options of every reset.

    Attributes:
        seats: The agents of each game, in their order.
        scores: [games, agents]: the rewards so far in the games that the last step was taken in.
    """

    def __init__(self, pool: LanePool, picker: InfoPicker, options: dict[str, Any]) -> None:
        super().__init__(len(pool.arrays.outcomes), pool.spaces, pool.identity, picker.log)
        self.seats = pool.description.agents
        self.agents = len(self.seats)
        self.traits = pool.description.traits
        self._pool = pool
        self._picker = picker
        self._options = options
        self._blank_obs = flatten(placeholder(self.spaces.observation))
        self._acting = np.zeros((self.lanes // self.agents, self.agents), bool)
        self._finished = np.zeros(len(self._acting), bool)
        self.scores = np.zeros(self._acting.shape)

    @property
    def acting(self) -> Flags:
        return self._acting.flatten()

    def spaces_of(self, agent: int) -> Spaces:
        """Returns the spaces of the agent with that number."""
        return Spaces(*(at(space, self.seats[agent].key) for space in self.spaces))

    def finished_games(self, step: Step) -> Flags:
        return self._finished

    def _reset(self, seeds: Seeds) -> Tree:
        self._pool.seed_workers(one_seed(seeds))
        return self._start_games(np.arange(len(self._acting)), seeds[:: self.agents].copy())

    def _step(self, actions: Tree) -> Transition:
        arrays = self._pool.arrays
        for path, column in flatten(actions).items():
            arrays.actions[path][:] = column
        outcomes = arrays.outcomes
        outcomes[:] = BLANK_OUTCOME
        games: list[AgentsStep] = list(self._pool.call("step", self._pool.every_lane).values())
        self._acting = np.array([game.acting for game in games])
        self._finished = np.array([game.is_over for game in games])
        self.scores = np.array([game.scores for game in games], float)
        stepped = np.ravel([game.stepped for game in games])
        terminated, truncated = outcomes["terminated"] != 0, outcomes["truncated"] != 0
        self.lacks_final_obs |= any(game.lacks_final_obs for game in games)
        info = batched([info for game in games for info in game.infos])
        return Transition(
            next_obs=nest(arrays.obs),
            reward=outcomes["reward"].copy(),
            terminated=terminated,
            truncated=truncated,
            info=self._picker.pick((info, stepped | terminated | truncated)),
            skip=~stepped,
        )

    def _restart(self, ended: Flags, seeds: Seeds, next_obs: Tree) -> Tree:
        games = np.flatnonzero(self._finished)
        return self._start_games(games, self.numbering.take(len(games))[1] if len(games) else [])

    def _start_games(self, games: Any, seeds: Any) -> Tree:
        """Resets those games, each with a seed that all its lanes report. Returns every obs."""
        self._seeds.reshape(self._acting.shape)[games] = np.reshape(seeds, (-1, 1))
        pairs = zip(games.tolist(), seeds, strict=True)
        arguments = {game: (int(seed), self._options) for game, seed in pairs}
        for game, acting in self._pool.call("reset", arguments).items():
            self._acting[game] = acting
        # The policy also sees the lanes of agents that have left, whose last view may be NaN.
        obs = self._pool.arrays.obs
        for path, blank in self._blank_obs.items():
            obs[path][~self._acting.ravel()] = blank
        return nest(obs)

    def _render(self, lane: int) -> Any:
        if "render" not in self._pool.description.abilities:
            return None
        game = lane // self.agents
        return self._pool.call("render", {game: ()})[game]

    def _close(self) -> None:
        self._pool.close()
