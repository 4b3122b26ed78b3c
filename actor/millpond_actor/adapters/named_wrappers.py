"""Puts the wrappers that `env.wrappers` names round an environment."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorEnv

from millpond_core.errors import ConfigError, suggest
from millpond_core.system.plugins import PLUGIN_HINT, Named

WRAPPERS = Named("wrapper")
"""The wrappers that users have registered. They come before Gymnasium's of the same name."""


class Wrapper(NamedTuple):
    """One item of `env.wrappers`. `own` is the user's class, or None for Gymnasium's."""

    name: str
    keywords: dict[str, Any]
    own: Callable[..., Any] | None


def find_wrappers(listed: Sequence[Mapping[str, Any]]) -> list[Wrapper]:
    """Looks up each wrapper's name, and raises `ConfigError` for one that is unknown."""
    known = {*WRAPPERS, *wrappers.__all__, *wrappers.vector.__all__} - {"vector"}
    found = []
    for item in listed:
        keywords = dict(item)
        name = keywords.pop("name")
        if name not in known:
            raise ConfigError(f'unknown wrapper "{name}"{suggest(name, known)} {PLUGIN_HINT}')
        found.append(Wrapper(name, keywords, WRAPPERS.get(name)))
    return found


def wrapped(env: Any, chain: Sequence[Wrapper]) -> Any:
    """Returns the environment or the vector inside the wrappers. The first is the innermost."""
    for name, keywords, own in chain:
        wrap = own or _of_gymnasium(name, env)
        try:
            signature = inspect.signature(wrap)
            signature.bind(env, **keywords)
        except TypeError as error:
            raise ConfigError(f'env.wrappers cannot make "{name}": {error}') from None
        declared = signature.parameters
        env = wrap(env, **{k: _as_declared(v, declared.get(k)) for k, v in keywords.items()})
    return env


def _as_declared(value: Any, parameter: inspect.Parameter | None) -> Any:
    """Makes a tuple or an array of a list, if the parameter takes that and no list.

    TOML has only lists. Annotations are read as text, since many cannot be evaluated at run time.
    """
    if not (isinstance(value, list) and parameter):
        return value
    declared = f"{parameter.annotation} {type(parameter.default).__name__}".lower()
    if re.search(r"\b(list|sequence|iterable)\b", declared):
        return value
    if "tuple" in declared:
        return _as_tuples(value)
    return np.array(value) if "ndarray" in declared else value


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _of_gymnasium(name: str, env: Any) -> Any:
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise ConfigError(
            f'the wrapper "{name}" is for Gymnasium\'s environments, and {type(env).__name__} is '
            "none: give env.wrappers one that you have named with register_wrapper"
        )
    is_vector = isinstance(env, VectorEnv)
    module = wrappers.vector if is_vector else wrappers
    if name not in module.__all__:
        kind = "vectors" if is_vector else "single environments"
        raise ConfigError(
            f'Gymnasium has no wrapper "{name}" for {kind}: take it out of env.wrappers'
        )
    return getattr(module, name)
