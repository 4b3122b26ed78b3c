"""Puts into words who is waiting for what, for a run that shows no progress."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

SERVER_NAME = "replay-server"
THIS_PROCESS = "this process"
"""The services of an in-process run all announce their activities under this name."""

_MOSTLY = 0.5
_OF_AN_ACTOR = {
    "": "stepping the environment",
    "credit": "waiting for the learner to need more steps",
    "room": "waiting for room in a table",
}


def describe_waits(status: Mapping[str, Any]) -> str:
    """Describes a server's status. The words stay the same for as long as nothing moves."""
    if status["finished"]:
        return ""
    tables = (_of_a_table(name, table) for name, table in status["tables"].items())
    return "; ".join([*tables, *_of_the_actors(status["fleet"])])


def _of_a_table(name: str, table: Mapping[str, Any]) -> str:
    if table["waiting_for"]:
        return str(table["waiting_for"])
    if not table["samplers"]:
        return f'table "{name}" has no learner yet'
    if table["sampler_blocked_ratio"] > _MOSTLY:
        ready = f"{table['ready_steps']:,} steps ready and {table['open_steps']:,} open"
        return f'the learner waits for a batch of table "{name}", which has {ready}'
    return f'the learner of table "{name}" is in an update'


def _of_the_actors(fleet: Mapping[str, Any]) -> Iterator[str]:
    if not fleet:
        yield "no actor is connected"
    for wait, count in sorted(Counter(each["waiting_for"] for each in fleet.values()).items()):
        who = "the actor is" if len(fleet) == 1 else f"{count} of the actors are"
        yield f"{who} {_OF_AN_ACTOR[wait]}"
