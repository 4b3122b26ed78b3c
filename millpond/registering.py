"""How a plugin gives names to its environments, networks, algorithms and scorers."""

from collections.abc import Callable
from typing import Any, TypeVar

from millpond_actor import environments
from millpond_actor.adapters.named_wrappers import WRAPPERS
from millpond_core.errors import ConfigError
from millpond_core.policies.opponents import RANDOM, SCRIPTS
from millpond_core.policies.settings import BUILT_IN_ENCODERS, ENCODERS, POLICIES
from millpond_core.system.plugins import Named, Registry
from millpond_learner.settings import ALGORITHMS
from millpond_learner.trackers.base import BUILT_IN_TRACKERS, TRACKERS
from millpond_replay.tables.scorers.settings import SCORERS

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)

_NAMED = {"wrapper": WRAPPERS, "encoder": ENCODERS, "opponent": SCRIPTS, "tracker": TRACKERS}
_REGISTRIES: dict[str, Registry[Any]] = {
    "policy": POLICIES,
    "algorithm": ALGORITHMS,
    "scorer": SCORERS,
}


def register_env(name: str, *, vector: bool = False) -> Callable[[F], F]:
    """Decorates a class or function that makes an environment from `env.kwargs`.

    It may make a Gymnasium environment or a PettingZoo game, parallel or in turns.

    Args:
        name: The id for `env.id` to name.
        vector: If true, what is decorated takes the number of lanes first, and makes a vector
            of that many environments: Gymnasium's, Isaac Lab's or mjlab's, or rsl_rl's `VecEnv`.

    Raises:
        ConfigError: The name is taken, or cannot be an id.
    """
    _check_name(name)

    def register(factory: F) -> F:
        environments.register(name, factory, vector)
        return factory

    return register


def register_wrapper(name: str) -> Callable[[F], F]:
    """Decorates a class or function, so that `env.wrappers` can name it.

    It is called with the environment and the keywords of its item, and returns the wrapped one.

    Raises:
        ConfigError: The name is taken.
    """
    return _naming(WRAPPERS, name)


def register_encoder(name: str) -> Callable[[F], F]:
    """Decorates a `torch.nn.Module`, so that `policy.encoder` can put it in a built-in policy.

    It is made with the observation space and `policy.encoder_kwargs`. Its `forward` maps [N, ...]
    observations, nested as the space is and in its dtypes, to [N, features].

    Raises:
        ConfigError: The name is taken.
    """
    if isinstance(name, str) and name.lower() in BUILT_IN_ENCODERS:
        raise ConfigError(f'encoder "{name}" is built in: choose another name')
    return _naming(ENCODERS, name)


def register_opponent(name: str) -> Callable[[F], F]:
    """Decorates a script that plays a game, so that `[agents]` and `--against` can name it.

    It is called with one agent's observation whenever that is to act, and returns its action.

    Raises:
        ConfigError: The name is taken.
    """
    if name == RANDOM:
        raise ConfigError(f'opponent "{name}" is built in: choose another name')
    return _naming(SCRIPTS, name)


def register_tracker(name: str) -> Callable[[F], F]:
    """Decorates a subclass of `Tracker`, so that `run.trackers` can name it.

    Raises:
        ConfigError: The name is taken.
    """
    if isinstance(name, str) and name in BUILT_IN_TRACKERS:
        raise ConfigError(f'tracker "{name}" is built in: choose another name')
    return _naming(TRACKERS, name)


def register_policy(name: str) -> Callable[[C], C]:
    """Decorates a subclass of `Policy`, so that `policy.kind` can name it.

    Raises:
        ConfigError: The name is taken, or the class is no `Policy`.
    """
    return _registering(POLICIES, name, "Policy")


def register_algorithm(name: str) -> Callable[[C], C]:
    """Decorates a subclass of `Algorithm`, so that a learner's `algorithm` can name it.

    Raises:
        ConfigError: The name is taken, or the class is no `Algorithm`.
    """
    return _registering(ALGORITHMS, name, "Algorithm")


def register_scorer(name: str) -> Callable[[C], C]:
    """Decorates a subclass of `Scorer`, so that a window table's `scorer` can name it.

    Raises:
        ConfigError: The name is taken, or the class is no `Scorer`.
    """
    return _registering(SCORERS, name, "Scorer")


def registered(kind: str, name: str) -> Any:
    """Returns a user's "environment", "policy" or the like of that name, or None."""
    if kind == "environment":
        return environments.registered(name)
    return _NAMED[kind].get(name) if kind in _NAMED else _REGISTRIES[kind].registered(name)


def adopt(kind: str, name: str, target: Any) -> None:
    """Registers what `registered` gave in another process. Importing it may have done so."""
    if kind == "environment":
        environments.adopt(name, target)
    elif kind in _NAMED:
        _NAMED[kind][name] = target
    elif name not in _REGISTRIES[kind].names:
        _REGISTRIES[kind].register(name, target, target.Settings)


def _naming(known: Named, name: str) -> Callable[[F], F]:
    _check_name(name)

    def register(target: F) -> F:
        known.register(name, target)
        return target

    return register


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
