"""Which player has which of a game's agents."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from millpond_actor.vectors.base import Vector
from millpond_actor.vectors.multi_agent import MultiAgentVector
from millpond_core.errors import ConfigError
from millpond_core.policies.spaces.supported import Spaces


def as_a_game(vector: Vector, needed_by: str) -> MultiAgentVector:
    """Returns a game of several agents. For any other vector it refuses what `needed_by` names."""
    if not isinstance(vector, MultiAgentVector) or vector.agents < 2:
        raise ConfigError(
            f'{needed_by} is for a PettingZoo game of several agents, but "{vector.identity.id}" '
            "has one player: leave it out, or if it is a preset's, use another such as ppo"
        )
    return vector


class Seating:
    """The section [agents], applied to a game. A *seat* is the number of one of its agents.

    Args:
        vector: The game.
        agents: Patterns of agents' names, with their players. With none, the first learner has all.
        learners: The names of the learners that play.

    Attributes:
        players: The name of each seat's player.

    Raises:
        ConfigError: An agent has no player, a pattern has no agent, or a learner's agents differ.
    """

    def __init__(
        self, vector: MultiAgentVector, agents: Mapping[str, str], learners: Sequence[str]
    ) -> None:
        self._vector = vector
        patterns = dict(agents) or {"*": learners[0]}
        names = [each.name for each in vector.seats]
        fitting = {
            name: next((p for p in patterns if name == p or fnmatchcase(name, p)), None)
            for name in names
        }
        if unused := next((each for each in patterns if each not in fitting.values()), None):
            raise ConfigError(
                f'[agents] has "{unused}", which fits no agent, or none that is left for it: '
                f"change it or take it out. The agents are {', '.join(names)}"
            )
        if name := next((each for each in names if fitting[each] is None), None):
            raise ConfigError(
                f'no pattern of [agents] fits "{name}": add one, such as "{name}" = "random"'
            )
        self.players = [patterns[str(fitting[name])] for name in names]
        for learner in learners:
            self._check_has_one_kind_of_agent(learner)

    def seats_of(self, *players: str) -> list[int]:
        return [seat for seat, player in enumerate(self.players) if player in players]

    def spaces_of(self, learner: str) -> Spaces:
        return self._vector.spaces_of(self.seats_of(learner)[0])

    def _check_has_one_kind_of_agent(self, learner: str) -> None:
        first, *others = self.seats_of(learner)
        for other in others:
            pairs = zip(*map(self._vector.spaces_of, (first, other)), strict=True)
            one, two = (self._vector.seats[seat] for seat in (first, other))
            for noun, (ours, theirs) in zip(Spaces._fields, pairs, strict=True):
                # Spaces that compare equal may yet differ, as in the order of a Dict's keys.
                if one.key != two.key and (ours != theirs or noun == "action"):
                    raise ConfigError(
                        f'agents "{one.name}" and "{two.name}" have different {noun} spaces, '
                        f'{ours} and {theirs}, but the policy of "{learner}" would play both: '
                        "give each a learner of its own in [agents], or give them one space"
                    )
