"""A vector of games that have several agents. Each agent is a lane, and all share the policy.

An agent's episode ends when it leaves its game. Its lane is then skipped until it plays again,
which is usually when the last agent has left too, and the game restarts.
"""

from typing import Any, NamedTuple

import numpy as np

from millpond_actor.vectors.base import Flags, Step, Transition, Vector
from millpond_actor.vectors.info import InfoPicker, batched
from millpond_actor.vectors.lane_pool import LanePool
from millpond_actor.vectors.seeds import Seeds, one_seed
from millpond_actor.vectors.shared_arrays import BLANK_OUTCOME
from millpond_core.data.tree import Tree, flatten, nest
from millpond_core.policies.entries import placeholder


class AgentsStep(NamedTuple):
    """What a game's `step` returns. Each list has an item for each of its agents.

    Attributes:
        playing: Whether the agent is to act on the next step.
        infos: The agent's info.
        lacks_final_obs: Whether any agent was truncated with no observation.
    """

    playing: list[bool]
    infos: list[dict[str, Any]]
    lacks_final_obs: bool


class MultiAgentVector(Vector):
    """Takes ownership of a pool's games. Agent a of game g is the lane `g * agents + a`.

    Args:
        pool: The games.
        picker: Picks the entries of `info` to record.
        options: The options of every reset.
    """

    def __init__(self, pool: LanePool, picker: InfoPicker, options: dict[str, Any]) -> None:
        super().__init__(len(pool.arrays.outcomes), pool.spaces, pool.identity, picker.log)
        self.agents = pool.description.agents
        self.traits = pool.description.traits
        self._pool = pool
        self._picker = picker
        self._options = options
        self._blank_obs = flatten(placeholder(self.spaces.observation))
        self._playing = np.zeros((self.lanes // self.agents, self.agents), bool)
        self._finished = np.zeros(len(self._playing), bool)

    def finished_games(self, step: Step) -> Flags:
        return self._finished

    def _reset(self, seeds: Seeds) -> Tree:
        self._pool.seed_workers(one_seed(seeds))
        return self._start_games(np.arange(len(self._playing)), seeds[:: self.agents].copy())

    def _step(self, actions: Tree) -> Transition:
        arrays = self._pool.arrays
        for path, column in flatten(actions).items():
            arrays.actions[path][:] = column
        outcomes = arrays.outcomes
        outcomes[:] = BLANK_OUTCOME
        acted = self._playing.flatten()
        games: list[AgentsStep] = list(self._pool.call("step", self._pool.every_lane).values())
        self._playing = np.array([game.playing for game in games])
        self._finished = ~np.asarray(self._playing.any(axis=1))
        self.lacks_final_obs |= any(game.lacks_final_obs for game in games)
        info = batched([info for game in games for info in game.infos])
        return Transition(
            next_obs=nest(arrays.obs),
            reward=outcomes["reward"].copy(),
            terminated=outcomes["terminated"] != 0,
            truncated=outcomes["truncated"] != 0,
            info=self._picker.pick((info, acted)),
            skip=~acted,
        )

    def _restart(self, ended: Flags, seeds: Seeds, next_obs: Tree) -> Tree:
        games = np.flatnonzero(self._finished)
        return self._start_games(games, self.numbering.take(len(games))[1] if len(games) else [])

    def _start_games(self, games: Any, seeds: Any) -> Tree:
        """Resets those games, each with a seed that all its lanes report. Returns every obs."""
        self._seeds.reshape(self._playing.shape)[games] = np.reshape(seeds, (-1, 1))
        pairs = zip(games.tolist(), seeds, strict=True)
        arguments = {game: (int(seed), self._options) for game, seed in pairs}
        for game, playing in self._pool.call("reset", arguments).items():
            self._playing[game] = playing
        # The policy also sees the lanes of agents that have left, whose last view may be NaN.
        obs = self._pool.arrays.obs
        for path, blank in self._blank_obs.items():
            obs[path][~self._playing.ravel()] = blank
        return nest(obs)

    def _render(self, lane: int) -> Any:
        if "render" not in self._pool.description.abilities:
            return None
        game = lane // self.agents
        return self._pool.call("render", {game: ()})[game]

    def _close(self) -> None:
        self._pool.close()
