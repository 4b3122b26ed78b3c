"""How a plugin gives names to its environments, policies, algorithms and scorers."""

from collections.abc import Callable
from typing import Any, TypeVar

from millpond_actor import environments
from millpond_core.errors import ConfigError
from millpond_core.plugins import Registry
from millpond_core.policies.settings import POLICIES
from millpond_learner.settings import ALGORITHMS
from millpond_replay.scorers.settings import SCORERS

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


def register_env(name: str, *, vector: bool = False) -> Callable[[F], F]:
    """Decorates a class or function that makes a Gymnasium environment from `env.kwargs`.

    With `vector=True` it takes the number of lanes first, and makes a Gymnasium vector.
    """
    _check_name(name)

    def register(factory: F) -> F:
        environments.register(name, factory, vector)
        return factory

    return register


def register_policy(name: str) -> Callable[[C], C]:
    """Decorates a subclass of `Policy`, for `policy.kind` to name."""
    return _registering(POLICIES, name, "Policy")


def register_algorithm(name: str) -> Callable[[C], C]:
    """Decorates a subclass of `Algorithm`, for a learner's `algorithm` to name."""
    return _registering(ALGORITHMS, name, "Algorithm")


def register_scorer(name: str) -> Callable[[C], C]:
    """Decorates a subclass of `Scorer`, for a window table's `scorer` to name."""
    return _registering(SCORERS, name, "Scorer")


def _registering(registry: Registry[Any], name: str, base: str) -> Callable[[C], C]:
    _check_name(name)

    def register(target: C) -> C:
        if (settings := getattr(target, "Settings", None)) is None:
            raise ConfigError(f'"{name}" must be a subclass of millpond.{base}')
        registry.register(name, target, settings)
        return target

    return register


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise ConfigError('registering needs a name first, as in @register_env("MyEnv")')
