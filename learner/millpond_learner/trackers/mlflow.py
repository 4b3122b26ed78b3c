"""Logs a run to MLflow, which takes its store and experiment from its own MLFLOW_ variables."""

import re
from pathlib import Path
from typing import Any

import mlflow

from millpond_core.data.tree import dotted, flatten
from millpond_learner.trackers.base import Tracker

_TAG = "millpond.run_id"


class MLflow(Tracker):
    def __init__(self, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        super().__init__(folder, run_id, config)
        earlier = mlflow.search_runs(
            filter_string=f"tags.`{_TAG}` = '{run_id}'",
            search_all_experiments=True,
            output_format="list",
        )
        if earlier:
            mlflow.start_run(earlier[0].info.run_id)
        else:
            mlflow.start_run(run_name=folder.name, tags={_TAG: run_id})
            # A parameter cannot change, so only the artifact has the settings of a resumed run.
            mlflow.log_params({_allowed(dotted(p)): each for p, each in flatten(config).items()})
        mlflow.log_dict(config, "config.json")

    def log(self, metrics: dict[str, float], steps: int) -> None:
        mlflow.log_metrics({_allowed(name): value for name, value in metrics.items()}, steps)

    def log_video(self, path: Path, steps: int) -> None:
        mlflow.log_artifact(str(path), "videos")

    def close(self) -> None:
        mlflow.end_run()


def _allowed(name: str) -> str:
    """Replaces the characters that MLflow refuses in a name."""
    return re.sub(r"[^\w\-. :/]", "_", name)
