"""Makes a config's tables, and puts each whose device is "auto" where its learner is."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from millpond.config.sources import Sections
from millpond_core.errors import ConfigError
from millpond_core.system.settings import MAIN
from millpond_learner.settings import ALGORITHMS
from millpond_replay.tables.kinds import make_table
from millpond_replay.tables.settings import TableSettings
from millpond_replay.tables.table import Table


def make_tables(sections: Sections, tables: Mapping[str, TableSettings]) -> list[Table]:
    """Makes the tables. An "auto" one stays on the host if all its learners are on the CPU."""
    made = []
    for name, settings in tables.items():
        devices = _devices_of_readers(sections, name) if settings.device == "auto" else []
        gpus = [device for device in devices if device != "cpu"]
        on_the_host = {"device": "cpu"} if devices and not gpus else {}
        # The setting stays "auto" for a GPU, so that the table can still fall back to the host.
        with _as_current_card(gpus[0]) if gpus else nullcontext():
            made.append(make_table(name, settings.model_copy(update=on_the_host)))
    return made


def _devices_of_readers(sections: Sections, table: str) -> list[str]:
    """Returns the `device` of each learner that may read the table, with the main one's first."""
    learners = sections["learners"] if isinstance(sections["learners"], Mapping) else {}
    in_order = (learners[name] for name in sorted(learners, key=lambda name: name != MAIN))
    readers = (_with_defaults(each) for each in in_order if isinstance(each, Mapping))
    return [
        str(each.get("device", "auto")) for each in readers if each.get("table", table) == table
    ]


def _with_defaults(learner: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        return dict(ALGORITHMS.parse(learner, "learners"))
    except ConfigError:
        return learner  # A server need not have the plugin of a learner's algorithm.


def _as_current_card(device: str) -> AbstractContextManager[object]:
    """Has "auto" mean the learner's card, if it names one that this machine has too."""
    index = device.removeprefix("cuda:")
    if index.isdecimal() and torch.cuda.is_available() and int(index) < torch.cuda.device_count():
        return torch.cuda.device(int(index))
    return nullcontext()
