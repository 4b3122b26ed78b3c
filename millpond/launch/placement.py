"""Makes a config's tables, and puts each whose device is "auto" where its learner is.

A GPU is the faster place only if batches can reach the learner without leaving it.
"""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from millpond.config.policies import parse_learner
from millpond.config.sources import Sections
from millpond_core.errors import ConfigError
from millpond_core.system.settings import MAIN
from millpond_core.tensors.card import card_of
from millpond_core.tensors.convert import resolve_device
from millpond_core.wire import invitation
from millpond_replay.tables.kinds import make_table
from millpond_replay.tables.settings import TableSettings
from millpond_replay.tables.table import Table

log = logging.getLogger("millpond")


def make_tables(
    sections: Sections,
    tables: Mapping[str, TableSettings],
    has_local_learners: bool = True,
    is_a_shard: bool = False,
) -> list[Table]:
    """Makes the tables. An "auto" one goes on a GPU only if a learner can map its memory there."""
    made = []
    for name, settings in tables.items():
        readers = _readers(sections, name) if settings.device == "auto" else []
        gpus = [device for each in readers if (device := str(each.get("device", "auto"))) != "cpu"]
        # The setting stays "auto" for a GPU, so that the table can still fall back to the host.
        with _as_current_card(gpus[0]) if gpus else nullcontext():
            is_on_the_host = bool(readers) and not gpus
            if settings.device == "auto" and not is_on_the_host and torch.cuda.is_available():
                is_joined = is_a_shard or (bool(readers) and all(e.get("mix") for e in readers))
                if obstacle := _obstacle_to_sharing(has_local_learners, is_joined):
                    log.info('table "%s" is on the host, since %s', name, obstacle)
                    is_on_the_host = True
            changes = {"device": "cpu"} if is_on_the_host else {}
            made.append(make_table(name, settings.model_copy(update=changes)))
    return made


def _obstacle_to_sharing(has_local_learners: bool, is_joined: bool) -> str | None:
    """Says why a learner could not map the memory of the current GPU, if it could not."""
    if not has_local_learners:
        return 'its learner may be on another machine (if not, set its device to "cuda")'
    if is_joined:
        return "the batches of shards and of mixed tables are joined there"
    if not invitation.is_allowed():
        return "this server shares no memory"
    return None if card_of(resolve_device("cuda")) else "the GPU cannot share its memory"


def _readers(sections: Sections, table: str) -> list[Mapping[str, Any]]:
    """Returns the keys of each learner that may read the table, with the main one's first."""
    learners = sections["learners"] if isinstance(sections["learners"], Mapping) else {}
    in_order = (learners[name] for name in sorted(learners, key=lambda name: name != MAIN))
    readers = (_with_defaults(each) for each in in_order if isinstance(each, Mapping))
    return [each for each in readers if each.get("table", table) == table or _mixes(each, table)]


def _mixes(learner: Mapping[str, Any], table: str) -> bool:
    return isinstance(mix := learner.get("mix"), Mapping) and table in mix


def _with_defaults(learner: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        return dict(parse_learner(learner, "learners"))
    except ConfigError:
        return learner  # A server need not have the plugin of a learner's algorithm.


def _as_current_card(device: str) -> AbstractContextManager[object]:
    """Has "auto" mean the learner's card, if it names one that this machine has too."""
    index = device.removeprefix("cuda:")
    if index.isdecimal() and torch.cuda.is_available() and int(index) < torch.cuda.device_count():
        return torch.cuda.device(int(index))
    return nullcontext()
