"""checkpoint.safetensors: all that a learner needs to go on. Nothing in it is pickled."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch

from millpond_core.errors import DamagedFileError, MillpondError
from millpond_core.migrations import CHECKPOINT_VERSION, migrate_checkpoint
from millpond_core.system.files import write_atomically
from millpond_core.system.run_folder import CHECKPOINT, POLICY, PREVIOUS_CHECKPOINT
from millpond_core.tensors.weights import dump_file, read_file

log = logging.getLogger("millpond")

ParameterNames: TypeAlias = Mapping[str, Sequence[str]]
"""The parameters of each of an algorithm's optimisers, which a reader of their state must give."""


def save_checkpoint(state: Mapping[str, Any], path: Path, previous: Path | None = None) -> None:
    """Writes tensors and plain values, which may be nested in mappings, lists and tuples.

    The tensors are the file's own. An outline in JSON holds the rest, and says where each belongs.
    The file that was at `path` is kept as `previous`, if that is given.
    """
    tensors: dict[str, torch.Tensor] = {}

    def outline(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            name = str(len(tensors))
            tensors[name] = part
            return {"tensor": name}
        if isinstance(part, Mapping):  # It is kept as pairs, because its keys may be numbers.
            return {"dict": [[outline(key), outline(value)] for key, value in part.items()]}
        if isinstance(part, list | tuple):
            return {"list" if isinstance(part, list) else "tuple": [outline(each) for each in part]}
        if part is None or isinstance(part, int | float | str):
            return part
        raise MillpondError(
            f"a checkpoint cannot hold a {type(part).__name__}: an algorithm's state_dict() may "
            "have only tensors, numbers, strings and None, in mappings, lists and tuples"
        )

    metadata = {"outline": json.dumps(outline(state))}
    write_atomically(path, dump_file(tensors, metadata, "checkpoint", CHECKPOINT_VERSION), previous)


def load_newest_checkpoint(folder: Path, parameter_names: ParameterNames | None = None) -> Any:
    """Returns the state in a run's newest sound checkpoint, or None if the run has none yet.

    A damaged checkpoint is set aside once the one before it has proved sound.
    """
    newest, previous = folder / CHECKPOINT, folder / PREVIOUS_CHECKPOINT
    faults = []
    for path in filter(Path.exists, (newest, previous)):
        try:
            state = load_checkpoint(path, parameter_names)
        except DamagedFileError as fault:
            faults.append(str(fault))
            continue
        if faults:
            newest.replace(f"{newest}.damaged")
            log.warning("%s; going back to %s", faults[0], path.name)
        return state
    if faults:
        raise DamagedFileError(
            f"{'; '.join(faults)}. Put a copy in its place, or start a new run with another --out. "
            f"{POLICY} is a file of its own, and may still be sound"
        )
    return None


def load_checkpoint(path: Path, parameter_names: ParameterNames | None = None) -> Any:
    """Returns the state that `save_checkpoint` wrote, in today's form."""
    tensors, metadata, version = read_file(path, "checkpoint", CHECKPOINT_VERSION)

    def filled(part: Any) -> Any:
        match part:
            case {"tensor": name}:
                return tensors[name]
            case {"dict": pairs}:
                return {filled(key): filled(value) for key, value in pairs}
            case {"list": items}:
                return [filled(each) for each in items]
            case {"tuple": items}:
                return tuple(filled(each) for each in items)
        return part

    try:
        state = filled(json.loads(metadata["outline"]))
        return migrate_checkpoint(state, version, parameter_names or {})
    except (ValueError, LookupError, TypeError) as error:  # Not every file has a checksum.
        raise DamagedFileError(f"the checkpoint {path} is damaged ({error!r})") from None
