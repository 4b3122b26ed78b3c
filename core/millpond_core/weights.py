"""Weights as safetensors bytes."""

from collections.abc import Mapping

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
