"""Lets several players play a vector of games, one move at a time."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from millpond_actor.games.players import Player
from millpond_actor.heartbeat import Heartbeat
from millpond_actor.stepping.driver import call_env
from millpond_actor.vectors.base import Step
from millpond_actor.vectors.multi_agent import MultiAgentVector
from millpond_core.data.arrays import Array
from millpond_core.data.tree import KeyPath, at, flatten, nest
from millpond_core.policies.spaces.entries import entries, placeholder


class Lineup(NamedTuple):
    """The players of one game, who stay for all of it.

    Attributes:
        players: The player of each seat.
        challenger: The one whose wins are counted, if any.
    """

    players: list[Player]
    challenger: Player | None = None

    def outcome(self, scores: Array) -> int:
        """Returns 1 if the challenger has the highest score alone, 0 if it shares it, else -1."""
        is_own = np.array([each is self.challenger for each in self.players])
        return int(np.sign(scores[is_own].max() - scores[~is_own].max()))


class Match:
    """Resets a vector of games, and then has whoever's turn it is act in each.

    Args:
        vector: The games.
        line_up: Returns the players of a game that starts, given its place in the vector.
        seed: The seed of the first games.
        heartbeat: Calls into the environment go inside it.

    Attributes:
        outcomes: For each game with a challenger that the last move has ended, its place in the
            vector, its challenger, and its `Lineup.outcome`.
    """

    def __init__(
        self,
        vector: MultiAgentVector,
        line_up: Callable[[int], Lineup],
        seed: int | None,
        heartbeat: Heartbeat,
    ) -> None:
        self.outcomes: list[tuple[int, Player, int]] = []
        self._vector = vector
        self._line_up = line_up
        self._heartbeat = heartbeat
        self._obs = call_env(heartbeat, vector.reset, seed)
        self._first = np.ones(vector.lanes, bool)
        self._lineups: dict[int, Lineup] = {}
        # The lanes that do not act keep these. Boxes stay as drawn, until the vector clips them.
        blank = flatten(placeholder(vector.spaces.action))
        self._actions = {
            path: np.full(
                (vector.lanes, *space.shape), blank[path], float if isinstance(space, Box) else int
            )
            for path, space in entries(vector.spaces.action).items()
        }

    def lineup(self, game: int) -> Lineup:
        """Returns the players of the game that is under way at this place in the vector."""
        if game not in self._lineups:
            self._lineups[game] = self._line_up(game)
        return self._lineups[game]

    def move(self) -> Step:
        """Has every agent act whose turn it is, and returns the vector's step."""
        vector = self._vector
        acting = vector.acting
        turns: defaultdict[tuple[Player, KeyPath], list[int]] = defaultdict(list)
        for lane in np.flatnonzero(acting).tolist():
            game, seat = divmod(lane, vector.agents)
            turns[self.lineup(game).players[seat], vector.seats[seat].key].append(lane)
        for (player, key), lanes in turns.items():
            actions = player.act(at(self._obs, key), self._first, np.array(lanes))
            for path, chosen in flatten(actions).items():
                self._actions[*key, *path][lanes] = chosen
        step = call_env(self._heartbeat, vector.step, nest(self._actions))
        self._obs = step.obs
        self._first = (self._first & ~acting) | step.terminated | step.truncated
        self.outcomes = []
        for game in np.flatnonzero(vector.finished_games(step)).tolist():
            lineup = self._lineups.pop(game)
            if lineup.challenger:
                outcome = lineup.outcome(vector.scores[game])
                self.outcomes.append((game, lineup.challenger, outcome))
        return step
