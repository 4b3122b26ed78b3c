"""checkpoint.safetensors: all that a learner needs to go on. Nothing in it is pickled."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from millpond_core.errors import MillpondError
from millpond_core.files import write_atomically
from millpond_core.weights import dump_weights, read_weights

FORMAT_VERSION = 1


def save_checkpoint(state: Mapping[str, Any], path: Path) -> None:
    """`state` is tensors and plain values, in mappings, lists and tuples."""
    tensors: dict[str, torch.Tensor] = {}

    def outline(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            tensors[name := str(len(tensors))] = part
            return {"tensor": name}
        if isinstance(part, Mapping):  # as pairs, because an optimiser's keys are numbers
            return {"dict": [[outline(key), outline(value)] for key, value in part.items()]}
        if isinstance(part, list | tuple):
            return {"list" if isinstance(part, list) else "tuple": [outline(each) for each in part]}
        if part is None or isinstance(part, int | float | str):
            return part
        raise MillpondError(
            f"a checkpoint cannot hold a {type(part).__name__}: an algorithm's state_dict() may "
            "have only tensors, numbers, strings and None, in mappings, lists and tuples"
        )

    metadata = {"millpond_checkpoint_format": str(FORMAT_VERSION)}
    metadata["outline"] = json.dumps(outline(state))
    write_atomically(path, dump_weights(tensors, metadata))


def load_checkpoint(path: Path) -> Any:
    tensors, metadata = read_weights(path, "checkpoint", FORMAT_VERSION)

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

    return filled(json.loads(metadata["outline"]))
