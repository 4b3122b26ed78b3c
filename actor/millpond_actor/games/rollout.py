"""Plays games for a run: it chooses who plays each one, and gathers each learner's steps."""

import itertools
from collections.abc import Mapping

import numpy as np

from millpond_actor.games.learning_player import LearningPlayer
from millpond_actor.games.match import Lineup, Match
from millpond_actor.games.players import Opponents, Player
from millpond_actor.games.published import PublishedOpponents
from millpond_actor.games.seating import Seating
from millpond_actor.heartbeat import Heartbeat
from millpond_actor.recording.chunks import Collected, Credit
from millpond_actor.vectors.info_log import add_totals
from millpond_actor.vectors.multi_agent import MultiAgentVector
from millpond_core.errors import ConfigError
from millpond_core.policies.opponents import SelfPlaySettings
from millpond_core.system.run_folder import LOSSES, WINS
from millpond_core.system.run_info import Total

# An earlier policy is drawn for this share of the vector's games at once. So only a few play at a
# time, and each acts for many lanes in one call, however large the pool is.
_SHARE_OF_ONE_OPPONENT = 0.25
_SPARE_MOVES = 2  # A chunk ends after this many times the moves that its steps usually take.


def check_has_rivals(seating: Seating, learners: list[str]) -> None:
    """Refuses [self_play] if no learner would ever meet an earlier policy."""
    if len(seating.seats_of(*learners)) < 2:
        raise ConfigError(
            "[self_play] needs two agents or more that learners play, but [agents] leaves them "
            "one: give a learner another, or leave [self_play] out"
        )


class GameRollout:
    """Steps a vector of games, and cuts the steps of each learner's newest policy into chunks.

    Args:
        vector: The games.
        seating: Who plays each agent.
        learners: The newest policy of each learner that plays, by its name.
        published: The pools, and the saved policies that `seating` names.
        self_play: The config's section, if it has one.
        seed: Decides who plays, and what "random" does.
        heartbeat: Calls into the environment go inside it.
    """

    def __init__(
        self,
        vector: MultiAgentVector,
        seating: Seating,
        learners: Mapping[str, LearningPlayer],
        published: PublishedOpponents,
        self_play: SelfPlaySettings | None,
        seed: int,
        heartbeat: Heartbeat,
    ) -> None:
        self._agents = vector.agents
        self._seating = seating
        self._learners = learners
        self._published = published
        self._self_play = self_play
        self._opponents = Opponents(vector, seed, published.policy_of, heartbeat)
        self._generator = np.random.default_rng(seed)
        self._games_of_one_draw = max(int(vector.lanes / vector.agents * _SHARE_OF_ONE_OPPONENT), 1)
        self._games_against_the_past = itertools.count()
        self._drawn: dict[str, str] = {}  # Each learner has an opponent that stands in for it.
        self._learning: list[str] = []
        self._match = Match(vector, self._line_up, None, heartbeat)

    def collect(self, credits: Mapping[str, Credit]) -> dict[str, Collected]:
        """Plays until a lane has used up its credit. A learner with none plays, and gets no steps.

        Returns:
            A chunk for each learner that has had a step end.
        """
        for name in self._published.refresh():
            self._opponents.forget(name)
            self._drawn = {learner: each for learner, each in self._drawn.items() if each != name}
        self._learning = [*credits]
        moves = _SPARE_MOVES * self._agents * max(each.length for each in credits.values())
        for name, player in self._learners.items():
            player.start(credits[name].length if name in credits else 0, moves)
            player.version = credits[name].version if name in credits else 0
        for _ in range(moves):
            step = self._match.move()
            for player in self._learners.values():
                player.note(step)
            for _, challenger, outcome in self._match.outcomes:
                assert isinstance(challenger, LearningPlayer)
                shares = {WINS: Total(outcome > 0, 1), LOSSES: Total(outcome < 0, 1)}
                add_totals(challenger.totals, shares)
            if any(player.is_full for player in self._learners.values()):
                break
        return {name: chunk for name in credits if (chunk := self._learners[name].finish())}

    def _line_up(self, game: int) -> Lineup:
        names = self._seating.players
        players = [
            self._learners.get(name) or self._opponents.player(name, seat)
            for seat, name in enumerate(names)
        ]
        if not (self._self_play and self._generator.random() < self._self_play.past):
            return Lineup(players)
        number = next(self._games_against_the_past)
        # Learners take turns to meet the others' pools. One that plays alone takes turns by seat.
        sides = [self._seating.seats_of(name) for name in self._learning]
        if len(self._learners) == 1:
            sides = [[seat] for seat in sides[0]]
        # Each opponent that is drawn meets every side.
        if number % max(self._games_of_one_draw, len(sides)) == 0:
            self._drawn = {}
        kept = sides[number % len(sides)]
        for seat in self._seating.seats_of(*self._learners):
            if seat not in kept:
                players[seat] = self._stand_in(names[seat], seat)
        return Lineup(players, challenger=players[kept[0]])

    def _stand_in(self, learner: str, seat: int) -> Player:
        assert self._self_play
        if learner not in self._drawn:
            names = [*self._published.pool_of(learner), *self._self_play.opponents]
            self._drawn[learner] = names[self._generator.integers(len(names))]
        return self._opponents.player(self._drawn[learner], seat)
