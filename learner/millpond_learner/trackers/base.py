"""The interface of an experiment tracker, and the names that trackers go by."""

import importlib.util
import pkgutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from millpond_core.errors import ConfigError, suggest
from millpond_core.system.plugins import PLUGIN_HINT, Named

TRACKERS = Named("tracker")
"""The trackers that users have registered."""

# Each name is also that of its package, and of the extra that installs it.
BUILT_IN_TRACKERS = {"mlflow": "MLflow", "tensorboard": "TensorBoard", "wandb": "WeightsAndBiases"}


class Tracker:
    """Records a run somewhere. Subclass it, and override the methods that you need.

    It is made in a process of its own each time that a learner starts, so also when a run resumes.

    Attributes:
        folder: The folder of the run, or of its further learner.
        run_id: A random name for the run, which it keeps when it is resumed.
        config: The run's config, as nested sections with every default written out.
    """

    def __init__(self, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        self.folder = folder
        self.run_id = run_id
        self.config = config

    def log(self, metrics: dict[str, float], steps: int) -> None:
        """Takes numbers with names such as "run/mean_return", from that many steps into the run.

        An evaluation's come once it has been played, so `steps` may be lower than the last.
        """

    def log_video(self, path: Path, steps: int) -> None:
        """Takes the .gif file of an evaluation's episode."""

    def close(self) -> None:
        """Is called when the learner stops."""


def check_trackers(names: Iterable[str]) -> None:
    """Raises `ConfigError` if a tracker is unknown, or its package is not installed."""
    for name in (each for each in names if each not in TRACKERS):
        if name not in BUILT_IN_TRACKERS:
            known = suggest(name, [*BUILT_IN_TRACKERS, *TRACKERS])
            raise ConfigError(f'unknown tracker "{name}" in run.trackers{known} {PLUGIN_HINT}')
        if not is_installed(name):
            raise ConfigError(f"the tracker \"{name}\" needs: pip install 'millpond[{name}]'")


def is_installed(package: str) -> bool:
    # W&B leaves folders named wandb, which would pass for a package that has no file.
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin)


def tracker_named(name: str) -> Callable[..., Tracker]:
    """Returns a tracker's class. A built-in one imports its package now."""
    if name in TRACKERS:
        return TRACKERS[name]
    kind: type[Tracker] = pkgutil.resolve_name(f"{__package__}.{name}:{BUILT_IN_TRACKERS[name]}")
    return kind
