"""The sections [agents] and [self_play], and which tables each learner that plays fills."""

from collections.abc import Mapping
from typing import Any

from millpond.config.sources import Sections
from millpond_core.errors import ConfigError
from millpond_core.policies.opponents import RANDOM, SelfPlaySettings
from millpond_core.system.settings import MAIN
from millpond_learner.settings import LearnerSettings, WorldModelSettings
from millpond_replay.tables.settings import TableSettings


def parse_agents(sections: Sections) -> dict[str, str]:
    """Returns each pattern of agents' names with its player, in the order that they count in."""
    agents = sections.get("agents", {})
    if not isinstance(agents, Mapping):
        raise ConfigError(f'agents must be a section of keys such as "player_*" = "{MAIN}"')
    for pattern, player in agents.items():
        if not (isinstance(player, str) and player):
            raise ConfigError(
                f'agents.{pattern} is {player!r}, but must name a learner, a script, "{RANDOM}", a '
                "run's folder or a policy's file. Put a pattern that has a dot in quotes"
            )
    if agents and MAIN not in agents.values():
        raise ConfigError(f'[agents] must give "{MAIN}" an agent, since that learner leads the run')
    return {str(pattern): player for pattern, player in agents.items()}


def parse_self_play(sections: Sections) -> SelfPlaySettings | None:
    if "self_play" not in sections:
        return None
    return SelfPlaySettings.parse(sections["self_play"], "self_play")


def playing_learners(sections: Sections) -> list[str]:
    """Returns the names of the learners whose policies act, with the main one first."""
    learners = sections["learners"] if isinstance(sections["learners"], Mapping) else {}
    players = (name for name in parse_agents(sections).values() if name in learners)
    return list(dict.fromkeys([MAIN, *players]))


def owner_of_table(sections: Sections, table: str) -> str:
    """Returns the learner whose policy's steps a table gets. It needs none of a run's plugins."""
    for name in playing_learners(sections)[1:]:
        keys: Any = sections["learners"][name]
        if isinstance(keys, Mapping) and keys.get("table") == table:
            return name
    return MAIN


def check_sides(
    playing: list[str],
    owners: Mapping[str, str],
    tables: Mapping[str, TableSettings],
    learners: Mapping[str, LearnerSettings],
) -> None:
    """Refuses a learner that would play, and would not learn from its own steps alone."""
    if RANDOM in playing:
        raise ConfigError(f'a learner that plays cannot be named "{RANDOM}": choose another name')
    if len(playing) == 1:
        return
    for name in reversed(playing):  # A further learner is the likelier one to lack a table.
        learner = learners[name]
        if isinstance(learner, WorldModelSettings):
            raise ConfigError(f"learners.{name} is a world model, which cannot play an agent")
        filled = [each for each in learner.table_names if tables[each].is_written_by_actors]
        if learner.table not in filled or any(owners[each] != name for each in filled):
            raise ConfigError(
                f"learners.{name} plays, so it needs a table that gets the steps of no other "
                "policy: add a [tables.NAME] for each learner that plays, and name it in that "
                "learner's key `table`"
            )
