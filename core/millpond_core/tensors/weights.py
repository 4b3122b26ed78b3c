"""Weights as safetensors bytes, and as files that carry a format version and a checksum."""

import json
import zlib
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.numpy
import safetensors.torch
import torch

from millpond_core.data.arrays import Array
from millpond_core.data.weights import read_in_place, without_ties
from millpond_core.errors import DamagedFileError, MillpondError, check_name
from millpond_core.migrations import has_checksum
from millpond_core.tensors.transfer import bytes_of, to_host

_CHECKSUM = "crc32"
_USUAL_DTYPES = {torch.float32, torch.float64, torch.int64, torch.bool}


class WeightsFile(NamedTuple):
    weights: dict[str, torch.Tensor]
    metadata: dict[str, str]
    version: int


def dump_weights(weights: Mapping[str, torch.Tensor]) -> bytes:
    """Returns a state dict as the bytes of a safetensors file, which has tied weights once."""
    _check_tensors(weights)
    distinct, metadata = without_ties(weights, _memory_of)
    if any(each.dtype not in _USUAL_DTYPES for each in distinct.values()):
        return safetensors.torch.save(_separate_on_host(distinct), metadata)
    # The library is quicker with NumPy's arrays, which matters for a small network.
    arrays = [each.contiguous().numpy() for each in to_host([*distinct.values()])]
    return safetensors.numpy.save(dict(zip(distinct, arrays, strict=True)), metadata)


def load_weights(payload: Array) -> dict[str, torch.Tensor]:
    """Undoes `dump_weights`. The tensors share the memory of `payload`."""
    return read_in_place(payload, _as_tensor)


def copy_to_host(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns copies on the CPU, after one wait for a GPU. Weights that were tied still are."""
    _check_tensors(weights)
    places = {name: _memory_of(each) for name, each in weights.items()}
    distinct = dict(zip(places.values(), weights.values(), strict=True))
    fetched = to_host([each.clone() if each.is_cpu else each for each in distinct.values()])
    copies = dict(zip(distinct, fetched, strict=True))
    return {name: copies[place] for name, place in places.items()}


def dump_file(
    weights: Mapping[str, torch.Tensor], metadata: Mapping[str, str], noun: str, version: int
) -> bytes:
    """Returns the bytes of a "policy" or a "checkpoint" file, for `read_file`."""
    _check_tensors(weights)
    tensors = _separate_on_host(weights)
    described = {**metadata, f"millpond_{noun}_format": str(version)}
    return safetensors.torch.save(tensors, described | {_CHECKSUM: _checksum(tensors, described)})


def read_file(path: Path, noun: str, newest_version: int) -> WeightsFile:
    """Undoes `dump_file`, for any format version up to `newest_version`.

    Raises:
        DamagedFileError: The file is not as it was written.
        MillpondError: It cannot be opened, is not such a file, or has a newer format.
    """
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            weights = {name: file.get_tensor(name) for name in names}
    except OSError as error:
        raise MillpondError(f"cannot read a {noun} from {path}: {error}") from None
    except safetensors.SafetensorError as error:
        raise DamagedFileError(f"cannot read a {noun} from {path} ({error})") from None

    checksum = metadata.pop(_CHECKSUM, None)
    if checksum not in (None, _checksum(weights, metadata)):
        raise DamagedFileError(f"the {noun} {path} is damaged (its checksum is wrong)")
    if (found := metadata.get(f"millpond_{noun}_format")) is None:
        raise MillpondError(f"{path} is a safetensors file, but not a Millpond {noun}")
    if found not in map(str, range(1, newest_version + 1)):
        raise MillpondError(f"{path} has {noun} format {found}, which needs a newer Millpond")
    if checksum is None and has_checksum(int(found)):
        raise DamagedFileError(f"the {noun} {path} is damaged (its checksum is missing)")
    return WeightsFile(weights, metadata, int(found))


def _as_tensor(data: Array, dtype: str, shape: list[int]) -> torch.Tensor:
    kind = safetensors.torch._getdtype(dtype)
    flat = torch.frombuffer(data, dtype=kind) if len(data) else torch.empty(0, dtype=kind)
    return flat.view(shape)


def _check_tensors(weights: Mapping[str, torch.Tensor]) -> None:
    for name, value in weights.items():
        check_name("weight", name)
        if not isinstance(value, torch.Tensor):
            raise MillpondError(f'weight "{name}" is a {type(value).__name__}, not a tensor')


def _memory_of(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _separate_on_host(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the weights as safetensors takes them. It refuses any that share memory."""
    tensors = {}
    storages = set()
    for name, fetched in zip(weights, to_host([*weights.values()]), strict=True):
        tensor = fetched.contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return tensors


def _checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    """Covers the metadata, and each tensor's name, dtype, shape and bytes."""
    outline = {name: [str(each.dtype), list(each.shape)] for name, each in tensors.items()}
    crc = zlib.crc32(json.dumps([metadata, outline], sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(bytes_of(tensors[name]).numpy().data, crc)
    return f"{crc:08x}"
