"""Millpond: a distributed actor-learner and replay service for PyTorch.

The names in `__all__` are the public API. Each is imported when first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from millpond.registering import (
        register_algorithm,
        register_env,
        register_policy,
        register_scorer,
    )
    from millpond.training import train
    from millpond.vectors import make_vector
    from millpond_actor.timed import TimedActions
    from millpond_core.batch import Batch
    from millpond_core.client.client import Client
    from millpond_core.errors import (
        ChunkError,
        ConfigError,
        EnvError,
        MillpondError,
        RunFinishedError,
        ServerUnavailableError,
    )
    from millpond_core.policies.base import Evaluation, Policy
    from millpond_core.policies.file import load_policy
    from millpond_core.policies.settings import PolicySettings
    from millpond_core.spaces import Branching
    from millpond_core.spec import Field
    from millpond_learner.algorithm import Algorithm
    from millpond_learner.settings import LearnerSettings
    from millpond_replay.path_table import PathTable
    from millpond_replay.scorers.base import Scorer
    from millpond_replay.scorers.settings import ScorerSettings
    from millpond_replay.server import Server
    from millpond_replay.window_table import WindowTable

__all__ = [
    "Algorithm",
    "Batch",
    "Branching",
    "ChunkError",
    "Client",
    "ConfigError",
    "EnvError",
    "Evaluation",
    "Field",
    "LearnerSettings",
    "MillpondError",
    "PathTable",
    "Policy",
    "PolicySettings",
    "RunFinishedError",
    "Scorer",
    "ScorerSettings",
    "Server",
    "ServerUnavailableError",
    "TimedActions",
    "WindowTable",
    "load_policy",
    "make_vector",
    "register_algorithm",
    "register_env",
    "register_policy",
    "register_scorer",
    "train",
]

_HOMES = {
    "Algorithm": "millpond_learner.algorithm",
    "Batch": "millpond_core.batch",
    "Branching": "millpond_core.spaces",
    "ChunkError": "millpond_core.errors",
    "Client": "millpond_core.client.client",
    "ConfigError": "millpond_core.errors",
    "EnvError": "millpond_core.errors",
    "Evaluation": "millpond_core.policies.base",
    "Field": "millpond_core.spec",
    "LearnerSettings": "millpond_learner.settings",
    "MillpondError": "millpond_core.errors",
    "PathTable": "millpond_replay.path_table",
    "Policy": "millpond_core.policies.base",
    "PolicySettings": "millpond_core.policies.settings",
    "RunFinishedError": "millpond_core.errors",
    "Scorer": "millpond_replay.scorers.base",
    "ScorerSettings": "millpond_replay.scorers.settings",
    "Server": "millpond_replay.server",
    "ServerUnavailableError": "millpond_core.errors",
    "TimedActions": "millpond_actor.timed",
    "WindowTable": "millpond_replay.window_table",
    "load_policy": "millpond_core.policies.file",
    "make_vector": "millpond.vectors",
    "register_algorithm": "millpond.registering",
    "register_env": "millpond.registering",
    "register_policy": "millpond.registering",
    "register_scorer": "millpond.registering",
    "train": "millpond.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'millpond' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
