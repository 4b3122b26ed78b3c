"""What `compile = true` does: it has `torch.compile` compile a policy's methods."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy

F = TypeVar("F", bound=Callable[..., Any])
log = logging.getLogger("millpond")

_already_compiled: set[tuple[type, str]] = set()


def compiled(function: F) -> F:
    """Compiles a function for each set of shapes that it meets. Static ones suit CUDA graphs."""
    return cast(F, torch.compile(function, dynamic=False))


def compile_methods(policy: Policy, names: tuple[str, ...], device: torch.device, key: str) -> None:
    """Compiles those of these methods that the policy has.

    They are replaced in its class, for this whole process. A compiled method on the instance would
    be shared by a copy of it, such as a target network, and would use the wrong weights there.

    Raises:
        ConfigError: Torch cannot compile here. `key` is the setting that asked for it.
    """
    log.info("compiling the policy, which may take a minute")
    try:
        compiled(lambda ones: ones + ones)(torch.ones(2, device=device))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{key} is true, but torch.compile does not work here ({cause}): install a C++ "
            "compiler, or set it to false"
        ) from None
    kind = type(policy)
    for name in names:
        if hasattr(kind, name) and (kind, name) not in _already_compiled:
            setattr(kind, name, _compiled_method(getattr(kind, name)))
            _already_compiled.add((kind, name))


def _compiled_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps it once more, since a graph break loses the `self` of a method that is compiled."""
    function = compiled(method)
    return lambda self, *arguments, **keywords: function(self, *arguments, **keywords)
