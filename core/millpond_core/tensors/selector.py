"""Selectors: how a setting names a field or some of its entries, as "feet" or "obs[0:3, 7]"."""

import re
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import AfterValidator

from millpond_core.errors import ConfigError, suggest

if TYPE_CHECKING:
    from torch import Tensor

_FORM = re.compile(r"\s*([^\[\]]+?)\s*(?:\[([^\[\]]+)\])?\s*")
_PART = re.compile(r"\s*(?:(-?\d+)|(-?\d+)?\s*:\s*(-?\d+)?)\s*")


class _Parsed(NamedTuple):
    field: str
    parts: tuple[slice, ...]


@cache
def _parse(selector: str) -> _Parsed:
    form = _FORM.fullmatch(selector)
    found = [_PART.fullmatch(part) for part in form[2].split(",")] if form and form[2] else []
    if form is None or not all(found):
        raise ValueError('should be a field, or entries of one, as in "obs" or "obs[0:3, 7]"')
    parts = []
    for part in filter(None, found):
        one, start, stop = (None if each is None else int(each) for each in part.groups())
        parts.append(slice(start, stop) if one is None else slice(one, one + 1 or None))
    return _Parsed(form[1], tuple(parts))


Selector = Annotated[str, AfterValidator(lambda selector: _parse(selector) and selector)]


def field_of(selector: str) -> str:
    """Returns the dotted name of the field that a selector picks from."""
    return _parse(selector).field


def select(batch: Mapping[str, Any], selector: str, leading: int = 2) -> "Tensor":
    """Returns the selected entries as one axis after the `leading` ones.

    The entries of a field that has several axes are counted as if it were flat.
    """
    import torch  # It is imported late, because settings are checked without it.

    field, parts = _parse(selector)
    found: Any = batch
    for key in field.split("."):
        if not (isinstance(found, Mapping) and key in found):
            known = found if isinstance(found, Mapping) else ()
            raise ConfigError(f'"{selector}" names no field{suggest(key, known)}')
        found = found[key]
    if isinstance(found, Mapping):
        raise ConfigError(f'"{selector}" must name one of the fields inside: {", ".join(found)}')
    flat: Tensor = found.unsqueeze(-1).flatten(leading)
    width = flat.shape[-1]
    for part in parts:
        beyond = any(abs(end or 0) > width for end in (part.start, part.stop))
        if beyond or not range(width)[part]:
            raise ConfigError(f'"{selector}" does not fit field "{field}", of {width} entries')
    return torch.cat([flat[..., part] for part in parts], -1) if parts else flat


def flags(batch: Mapping[str, Any], selector: str) -> "Tensor":
    """Returns the selected entries as flags. An entry above 0.5 is set."""
    return select(batch, selector).float() > 0.5


def norms(batch: Mapping[str, Any], selector: str, width: int) -> "Tensor":
    """Groups the entries into vectors of `width`, and returns their norms. NaN counts as 0."""
    entries = select(batch, selector).float().nan_to_num(0.0, float("inf"), -float("inf"))
    if entries.shape[-1] % width:
        raise ConfigError(f'"{selector}" has {entries.shape[-1]} entries, not vectors of {width}')
    lengths: Tensor = entries.unflatten(-1, (-1, width)).square().sum(-1).sqrt()
    return lengths
