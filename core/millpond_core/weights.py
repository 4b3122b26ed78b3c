"""Weights as safetensors bytes and files."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

from millpond_core.errors import MillpondError


def dump_weights(
    weights: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None
) -> bytes:
    tensors, storages = {}, set()
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor):
            raise MillpondError(f'weight "{name}" is a {type(value).__name__}, not a tensor')
        tensor = value.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        # safetensors refuses tensors that share memory, as tied weights do.
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return safetensors.torch.save(tensors, metadata)


def load_weights(payload: bytes) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load(payload)
    except safetensors.SafetensorError as error:
        raise MillpondError(f"the published policy is not a safetensors file: {error}") from None


def read_weights(
    path: Path, noun: str, version: int
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors and metadata of a file whose "millpond_NOUN_format" is `version`."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            weights = {name: file.get_tensor(name) for name in names}
    except (OSError, safetensors.SafetensorError) as error:
        raise MillpondError(f"cannot read a {noun} from {path}: {error}") from None
    if (found := metadata.get(f"millpond_{noun}_format")) is None:
        raise MillpondError(f"{path} is a safetensors file, but not a Millpond {noun}")
    if found != str(version):
        raise MillpondError(f"{path} has {noun} format {found}, which needs a newer Millpond")
    return weights, metadata
