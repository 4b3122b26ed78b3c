"""Gives batches and weights to the user as torch tensors or as NumPy arrays.

This is all that the client needs torch for, and it imports torch only on first use.
"""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.batch import Batch, FlatBatch
from millpond_core.data.tree import flatten
from millpond_core.data.weights import dump_arrays, load_arrays
from millpond_core.errors import ConfigError, suggest
from millpond_core.wire.card_channel import Card


class Delivery(NamedTuple):
    """How batches reach their device.

    Attributes:
        make_batch: Runs on the stream's thread, as a batch arrives.
        hand_over: Runs on the user's thread, as `next` returns a batch.
        card: The GPU through whose memory batches may come, if any.
    """

    make_batch: Callable[[FlatBatch], Batch]
    hand_over: Callable[[Batch], None] = lambda batch: None
    card: Card | None = None


class Undelivered(Batch):
    """A batch on the host that has yet to be joined with others. `flat` is as it travelled."""

    def __init__(self, flat: FlatBatch) -> None:
        nested = flat.nested()
        super().__init__(dict(nested), nested.info)
        self.flat = flat


AS_IT_CAME = Delivery(Undelivered)


class Framework(Protocol):
    def delivery(self, device: Any) -> Delivery: ...

    def load_weights(self, payload: Array) -> dict[str, Any]: ...


class _NumPy:
    def delivery(self, device: Any) -> Delivery:
        if str(device) != "cpu":
            raise ConfigError(f'NumPy arrays cannot go to "{device}": use framework="torch"')
        return Delivery(FlatBatch.as_numpy)

    def load_weights(self, payload: Array) -> dict[str, Any]:
        return load_arrays(payload)


class _Torch:
    def delivery(self, device: Any) -> Delivery:
        _require_torch()
        from millpond_core.tensors.convert import batch_on_device, resolve_device
        from millpond_core.tensors.transfer import needing_gpu_memory, record_stream

        target = resolve_device(device)

        def make_batch(batch: FlatBatch) -> Batch:
            with needing_gpu_memory("a batch", "lower the sampler's size or prefetch"):
                return batch_on_device(batch, target, ahead=True)

        if target.type == "cpu":
            return Delivery(partial(batch_on_device, device=target))

        def hand_over(batch: Batch) -> None:
            leaves = flatten({"columns": batch, "info": vars(batch.info)}).values()
            record_stream(*(each for each in leaves if hasattr(each, "is_cuda")))

        return Delivery(make_batch, hand_over, card_of(target))

    def load_weights(self, payload: Array) -> dict[str, Any]:
        _require_torch()
        from millpond_core.tensors.weights import load_weights

        return load_weights(payload)


_FRAMEWORKS: dict[str, Framework] = {"torch": _Torch(), "numpy": _NumPy()}


def framework_named(name: str) -> Framework:
    if name not in _FRAMEWORKS:
        raise ConfigError(f'unknown framework "{name}"{suggest(str(name), _FRAMEWORKS)}')
    return _FRAMEWORKS[name]


def card_of(device: Any) -> Card | None:
    """Returns the GPU that a torch device is, if it is one that can share its memory."""
    from millpond_core.tensors import card

    return card.card_of(device)


def dump_weights(weights: Mapping[str, Any]) -> bytes:
    """Returns tensors, or NumPy arrays, as the payload of a policy."""
    if all(isinstance(each, np.ndarray | np.generic) for each in weights.values()):
        return dump_arrays({name: np.asarray(each) for name, each in weights.items()})
    _require_torch("give every weight as a NumPy array")
    from millpond_core.tensors import weights as of_tensors

    return of_tensors.dump_weights(weights)


def _require_torch(cure: str = 'make the Client with framework="numpy"') -> None:
    # The light install lacks this folder, even where torch itself is installed.
    if find_spec("millpond_core.tensors") is None:
        raise ConfigError(f"millpond-client has no code for torch: {cure}, or install millpond")
