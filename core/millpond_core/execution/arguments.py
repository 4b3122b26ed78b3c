"""Splits a function's arguments or results into their tensors and everything else."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

from torch import Tensor

from millpond_core.data.batch import Batch

Outline: TypeAlias = tuple[Any, ...]
"""A value without its tensors' contents: its nesting, its constants, and their shapes and dtypes.

Two calls whose arguments have equal outlines can share one recording.
"""


def take_apart(value: Any, tensors: list[Tensor]) -> Outline:
    """Appends the value's tensors to `tensors`, and returns its outline.

    The value may be nested in mappings, lists, tuples, dataclasses and batches.
    """
    if isinstance(value, Tensor):
        tensors.append(value)
        return Tensor, value.shape, value.dtype
    if isinstance(value, (tuple, list)):
        return type(value), *[take_apart(each, tensors) for each in value]
    if isinstance(value, Batch):
        return Batch, take_apart(dict(value), tensors), take_apart(value.info, tensors)
    if isinstance(value, Mapping):
        return dict, *[(key, take_apart(each, tensors)) for key, each in value.items()]
    if isinstance(value, SimpleNamespace) or is_dataclass(value):
        return "attributes", type(value), take_apart(vars(value), tensors)
    return "constant", value


def put_together(outline: Outline, tensors: Iterator[Tensor]) -> Any:
    """Undoes `take_apart`, with the next of `tensors` in the place of each tensor."""
    kind, *parts = outline
    if kind is Tensor:
        return next(tensors)
    if kind == "constant":
        return parts[0]
    if kind is dict:
        return {key: put_together(each, tensors) for key, each in parts}
    if kind == "attributes":
        return parts[0](**put_together(parts[1], tensors))
    items = [put_together(each, tensors) for each in parts]
    return kind(items) if kind in (tuple, list) else kind(*items)  # A batch or a named tuple.
