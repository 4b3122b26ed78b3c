"""Who plays beside a policy that is evaluated in a game."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from millpond_actor.games.match import Lineup
from millpond_actor.games.players import Opponents, Player
from millpond_actor.games.seating import Seating
from millpond_actor.vectors.multi_agent import MultiAgentVector
from millpond_core.policies.base import Policy
from millpond_core.policies.files.policy_file import load_policy
from millpond_core.policies.opponents import file_of
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.settings import MAIN


def _saved_policy(name: str, spaces: Spaces) -> Policy:
    return load_policy(file_of(name, None, ()))


@dataclass(frozen=True)
class Company:
    """The other players of an evaluation. By default there are none.

    Attributes:
        own: The learner whose agents the evaluated policy plays.
        learners: All the learners that play, with the leading one first.
        agents: The config's section [agents].
        against: An opponent for all the other agents, whose wins and losses are then counted. If
            the policy has every agent, it keeps one in each game, and each in turn.
        policy_of: Returns the policy of another learner or a saved one, given its agent's spaces.
    """

    own: str = MAIN
    learners: Sequence[str] = (MAIN,)
    agents: Mapping[str, str] = field(default_factory=dict)
    against: str | None = None
    policy_of: Callable[[str, Spaces], Policy] = _saved_policy

    def seating(self, vector: MultiAgentVector) -> Seating:
        return Seating(vector, self.agents, self.learners)

    def line_up(self, seating: Seating, own: Player, others: Opponents, game: int) -> Lineup:
        """Returns the players of the evaluation's game with that number."""
        seats = seating.seats_of(self.own)
        if self.against and len(seats) == len(seating.players):
            seats = [seats[game % len(seats)]]
        players = [
            own if seat in seats else others.player(self.against or name, seat)
            for seat, name in enumerate(seating.players)
        ]
        return Lineup(players, challenger=own if self.against else None)
