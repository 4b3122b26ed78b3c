"""Millpond: a distributed actor-learner and replay service for PyTorch.

The names in `__all__` are the public API. Each is imported when first used.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from millpond.launch.training import train
    from millpond.registering import (
        register_algorithm,
        register_encoder,
        register_env,
        register_opponent,
        register_policy,
        register_scorer,
        register_tracker,
        register_wrapper,
    )
    from millpond.snapshots import open_snapshot
    from millpond.vectors import make_vector
    from millpond_actor.adapters.timed import TimedActions
    from millpond_core.client.client import Client
    from millpond_core.client.sampler import Sampler
    from millpond_core.client.writer import Writer
    from millpond_core.data.batch import Batch
    from millpond_core.data.spec import Field
    from millpond_core.errors import (
        ChunkError,
        ConfigError,
        EnvError,
        MillpondError,
        RunFinishedError,
        ServerUnavailableError,
    )
    from millpond_core.policies.base import Evaluation, Policy
    from millpond_core.policies.files.policy_file import load_policy, save_policy
    from millpond_core.policies.settings import PolicySettings
    from millpond_core.policies.spaces.supported import Branching
    from millpond_learner.algorithms.base import Algorithm
    from millpond_learner.algorithms.dqn import DQN
    from millpond_learner.algorithms.gradient import GradientAlgorithm
    from millpond_learner.algorithms.impala import IMPALA
    from millpond_learner.algorithms.ppo import PPO
    from millpond_learner.algorithms.sac import SAC
    from millpond_learner.schedules import Scheduled
    from millpond_learner.settings import LearnerSettings
    from millpond_learner.trackers.base import Tracker
    from millpond_replay.server import Server
    from millpond_replay.tables.paths.table import PathTable
    from millpond_replay.tables.scorers.base import Scorer
    from millpond_replay.tables.scorers.settings import ScorerSettings
    from millpond_replay.tables.windows.table import WindowTable

__all__ = [
    "DQN",
    "IMPALA",
    "PPO",
    "SAC",
    "Algorithm",
    "Batch",
    "Branching",
    "ChunkError",
    "Client",
    "ConfigError",
    "EnvError",
    "Evaluation",
    "Field",
    "GradientAlgorithm",
    "LearnerSettings",
    "MillpondError",
    "PathTable",
    "Policy",
    "PolicySettings",
    "RunFinishedError",
    "Sampler",
    "Scheduled",
    "Scorer",
    "ScorerSettings",
    "Server",
    "ServerUnavailableError",
    "TimedActions",
    "Tracker",
    "WindowTable",
    "Writer",
    "load_policy",
    "make_vector",
    "open_snapshot",
    "register_algorithm",
    "register_encoder",
    "register_env",
    "register_opponent",
    "register_policy",
    "register_scorer",
    "register_tracker",
    "register_wrapper",
    "save_policy",
    "train",
]

_HOMES = {
    "Algorithm": "millpond_learner.algorithms.base",
    "Batch": "millpond_core.data.batch",
    "Branching": "millpond_core.policies.spaces.supported",
    "ChunkError": "millpond_core.errors",
    "Client": "millpond_core.client.client",
    "ConfigError": "millpond_core.errors",
    "DQN": "millpond_learner.algorithms.dqn",
    "EnvError": "millpond_core.errors",
    "Evaluation": "millpond_core.policies.base",
    "Field": "millpond_core.data.spec",
    "GradientAlgorithm": "millpond_learner.algorithms.gradient",
    "IMPALA": "millpond_learner.algorithms.impala",
    "LearnerSettings": "millpond_learner.settings",
    "MillpondError": "millpond_core.errors",
    "PPO": "millpond_learner.algorithms.ppo",
    "PathTable": "millpond_replay.tables.paths.table",
    "Policy": "millpond_core.policies.base",
    "PolicySettings": "millpond_core.policies.settings",
    "RunFinishedError": "millpond_core.errors",
    "SAC": "millpond_learner.algorithms.sac",
    "Sampler": "millpond_core.client.sampler",
    "Scheduled": "millpond_learner.schedules",
    "Scorer": "millpond_replay.tables.scorers.base",
    "ScorerSettings": "millpond_replay.tables.scorers.settings",
    "Server": "millpond_replay.server",
    "ServerUnavailableError": "millpond_core.errors",
    "TimedActions": "millpond_actor.adapters.timed",
    "Tracker": "millpond_learner.trackers.base",
    "WindowTable": "millpond_replay.tables.windows.table",
    "Writer": "millpond_core.client.writer",
    "load_policy": "millpond_core.policies.files.policy_file",
    "make_vector": "millpond.vectors",
    "open_snapshot": "millpond.snapshots",
    "register_algorithm": "millpond.registering",
    "register_encoder": "millpond.registering",
    "register_env": "millpond.registering",
    "register_opponent": "millpond.registering",
    "register_policy": "millpond.registering",
    "register_scorer": "millpond.registering",
    "register_tracker": "millpond.registering",
    "register_wrapper": "millpond.registering",
    "save_policy": "millpond_core.policies.files.policy_file",
    "train": "millpond.launch.training",
}

_IN_THE_LIGHT_INSTALL = ("millpond_core.client", "millpond_core.data", "millpond_core.errors")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'millpond' has no attribute {name!r}")
    is_of_the_client = _HOMES[name].startswith(_IN_THE_LIGHT_INSTALL)
    if not is_of_the_client and importlib.util.find_spec("millpond_replay") is None:
        raise ImportError(f"millpond.{name} is not part of millpond-client: install millpond")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
